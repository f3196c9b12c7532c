from typing import Annotated

from embtool.cli.declarations import Declaration, set_argument, usage
from embtool.cli.flags import Committing, SetArgument
from embtool.cli.output.replies import Reply, commit_reply
from embtool.errors import BadInput, listed
from embtool.fdo.statistics.records import FIELDS, REQUIRED, FdoRecord, record_from_json
from embtool.ops.fdo.records import fdo_record
from embtool.ops.sources import Pick, only_table, open_source
from embtool.units import counted

DECLARATION = Declaration(watched_set=set_argument)


def command(
    path: SetArgument,
    run: Committing,
    program_key: Annotated[str | None, usage("--program-key K", "The compiled program.")] = None,
    table: Annotated[str | None, usage("--table NAME", "A table or a stack.")] = None,
    table_id: Annotated[int | None, usage("--table-id N", "The table, by its table_id.")] = None,
    max_ids: Annotated[int | None, usage("--max-ids N", "Most ids in a partition.")] = None,
    max_uniques: Annotated[
        int | None, usage("--max-uniques N", "Most distinct ids in a partition.")
    ] = None,
    sample_count: Annotated[int | None, usage("--sample-count N", "One chip's samples.")] = None,
    num_replica: Annotated[int | None, usage("--num-replica N", "Chips.")] = None,
    feature_width: Annotated[int | None, usage("--feature-width N", "The stack's width.")] = None,
    num_sc_per_chip: Annotated[
        int | None, usage("--num-sc-per-chip N", "SparseCores on a chip.")
    ] = None,
    mini_batch_splits: Annotated[
        str | None, usage("--mini-batch-splits S", "Kept as text.")
    ] = None,
    file: Annotated[str | None, usage("--from FILE", "Many records, as JSON Lines.")] = None,
) -> Reply:
    """Store what a minibatch demanded of a table.

    embtool fdo record ads.emb --from observed.jsonl
    embtool fdo record ads.emb --program-key train --table ads --max-ids 96 \\
      --max-uniques 64 --sample-count 256 --num-replica 8 \\
      --feature-width 16 --num-sc-per-chip 4
    """
    if table_id is not None:
        pick = Pick(tables=[table] if table else [], table_ids=[table_id])
        table = only_table(open_source(path, pick)).spec.name
    values = (
        *(program_key, table, max_ids, max_uniques, sample_count, num_replica),
        *(feature_width, num_sc_per_chip, mini_batch_splits),
    )
    given = {name: value for name, value in zip(FIELDS, values, strict=True) if value is not None}
    if file is not None and given:
        raise BadInput("--from takes every field from the file, so leave out the other flags.")
    result = fdo_record(path, _record(given) if file is None else file, run=run)
    return commit_reply(
        result,
        path,
        run.dry_run,
        lambda: f"stored {counted(result.details['records'], 'FDO record')}",
    )


def _record(given: dict[str, str | int]) -> FdoRecord:
    flags = {name: "--" + name.removesuffix("_name").replace("_", "-") for name in REQUIRED}
    if missing := [flag for name, flag in flags.items() if name not in given]:
        raise BadInput(f"fdo record needs {listed(missing)}; or --from FILE.")
    return record_from_json(given)
