from typing import Annotated

from embtool.cli.declarations import Declaration, source_if_set, together, usage
from embtool.cli.flags import Committing, PickFromSource, SourceArgument
from embtool.cli.output import fdo as shared
from embtool.cli.output.replies import Reply, commit_reply
from embtool.fdo.logs.features import parse_feature, read_features
from embtool.ops.fdo.scan import fdo_scan
from embtool.units import counted

DECLARATION = Declaration(
    sharing=lambda source, logs, spec, features: together(
        [source, *logs], small_files=[spec, features]
    ),
    watched_set=source_if_set,
)


def command(
    source: SourceArgument,
    logs: Annotated[
        list[str],
        usage(
            "LOG...",
            "CSV, JSON Lines, Parquet, Arrow, TFRecord, npz or npy: "
            "a file, a directory of parts, or - for stdin.",
        ),
    ],
    pick: PickFromSource,
    run: Committing,
    feature: Annotated[
        list[str] | None,
        usage("--feature COLUMN=TABLE", "By name, or by number from 0 without a header (repeats)."),
    ] = None,
    features: Annotated[str | None, usage("--features FILE", "One COLUMN=TABLE a line.")] = None,
    id_format: Annotated[str, usage("--id-format F", "int, hex, hash or key.")] = "int",
    list_separator: Annotated[
        str | None, usage("--list-separator S", "Between a cell's ids.")
    ] = None,
    padding: Annotated[str | None, usage("--padding ID", "An id that stands for none.")] = None,
    topology: Annotated[
        list[str] | None, usage("--topology T", "A slice (repeats; default: the source's).")
    ] = None,
    batch_size: shared.BatchSizeOption = None,
    max_batches: Annotated[int | None, usage("--max-batches N", "Stop after this many.")] = None,
    stack: shared.StackOption = None,
    quantile: shared.QuantileOption = 1.0,
    headroom: shared.HeadroomOption = 1.0,
    max_ids: Annotated[int | None, usage("--max-ids N", "Ids in a partition.")] = None,
    max_uniques: Annotated[int | None, usage("--max-uniques N", "Distinct ids in one.")] = None,
    buffer_size: Annotated[int | None, usage("--buffer-size N", "A device's buffer.")] = None,
    flavor: Annotated[str, usage("--flavor F", "Whose minibatch rule: jax or tf.")] = "jax",
    check: Annotated[bool, usage("--check", "Exit 1 if any id is dropped.")] = False,
    per_batch: Annotated[bool, usage("--per-batch", "List every batch.")] = False,
    save: Annotated[bool, usage("--save", "Store the results in the set.")] = False,
    program_key: shared.ProgramOption = "scan",
) -> Reply:
    """Count what a TPU would see of a log, and recommend limits.

    embtool fdo scan ads.emb clicks.csv --batch-size 4096 --save
    embtool fdo scan ads.emb day0.tsv.gz --feature 14=ads --id-format hex \\
      --topology v5p-16 --topology v6e-8 --batch-size 4096 --headroom 1.2
    embtool fdo scan ads.emb clicks.csv --max-ids 256 --max-uniques 64 --check
    """
    pairs = [] if features is None else read_features(features)
    result = fdo_scan(
        source,
        logs,
        features=[*pairs, *map(parse_feature, feature or ())],
        topologies=topology or (),
        batch_size=batch_size,
        max_batches=max_batches,
        stack=stack,
        id_format=id_format,
        list_separator=list_separator,
        padding=padding,
        flavor=flavor,
        max_ids=max_ids,
        max_uniques=max_uniques,
        buffer_size=buffer_size,
        check=check,
        quantile=quantile,
        headroom=headroom,
        save=save,
        program_key=program_key,
        pick=pick,
        run=run,
    )
    data: dict[str, object] = {
        "limits": shared.limits_json(result.limits),
        "results": [shared.result_json(scan, per_batch=per_batch) for scan in result.scans],
        "tables_not_counted": list(result.tables_not_counted),
    }
    lines = list(shared.verdict_lines(result.scans, result.tables_not_counted))
    for scan in result.scans:
        lines += shared.result_lines(scan, per_batch=per_batch)
    lines += shared.limits_lines(result.limits)
    if result.commit:
        summary = f"stored {counted(len(result.scans), 'FDO scan')}"
        saved = commit_reply(result.commit, source, run.dry_run, lambda: summary)
        data, lines = {**saved.data, **data}, [*lines, "", *saved.lines]
    return Reply(data, lines, exit_code=1 if check and result.dropped_ids else 0)
