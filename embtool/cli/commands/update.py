import os
import sys
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, set_argument, usage
from embtool.cli.flags import (
    Committing,
    InitOption,
    PickForGradients,
    ScaleOption,
    SeedOption,
    SetArgument,
    SettingsOption,
    pairs,
)
from embtool.cli.output.replies import Reply, commit_reply, named_tables
from embtool.ops.change.update import update
from embtool.units import counted

DECLARATION = Declaration(
    Section.CHANGE,
    lambda: Sharing.TOGETHER,  # Of gradients on stdin, the chief sends each row to its owner.
    watched_set=set_argument,
    uses_accelerator=lambda device: device != "cpu",
)


def command(
    path: SetArgument,
    gradients: Annotated[list[str], usage("GRADIENTS...", "Files, in order, or - for stdin.")],
    pick: PickForGradients,
    run: Committing,
    lr: Annotated[float | None, usage("--lr X", "The learning rate for this run.")] = None,
    settings: SettingsOption = None,
    combiner: Annotated[
        str | None, usage("--combiner C", "How bags were pooled: sum, mean or sqrtn.")
    ] = None,
    device: Annotated[str, usage("--device D", "auto, cpu, gpu or tpu.")] = "auto",
    unknown_keys: Annotated[
        str, usage("--unknown-keys WHAT", "error, or add: give them new rows.")
    ] = "error",
    init: InitOption = "normal",
    seed: SeedOption = 0,
    init_scale: ScaleOption = None,
) -> Reply:
    """Apply optimizer steps, all in one commit.

    embtool update ads.emb grads.npz --lr 0.01
    embtool update ads.emb bags.npz --combiner mean --set clip_gradient_max=1
    zcat steps.jsonl.gz | embtool update ads.emb - --once day-7
    embtool update ads.emb by-key.parquet --unknown-keys add
    """
    if device == "cpu" and "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Or JAX would claim the accelerators too.
    result = update(
        path,
        gradients,
        pick=pick,
        lr=lr,
        settings=pairs(settings, "--set"),
        combiner=combiner,
        device=device,
        unknown_keys=unknown_keys,
        init=init,
        seed=seed,
        init_scale=init_scale,
        run=run,
    )

    def summary() -> str:
        details = result.details
        added = details.get("keys_added")
        return (
            f"{counted(details['steps'], 'step')} on {named_tables(details['tables'])}, "
            f"{counted(details['gradient_rows'], 'gradient row')}, "
            f"{'' if added is None else counted(added, 'new key') + ', '}"
            f"on the {details['device'].upper()}"
        )

    return commit_reply(result, path, run.dry_run, summary)
