from embtool.cli.declarations import Declaration, set_argument
from embtool.cli.flags import SetArgument
from embtool.cli.output import fdo as shared
from embtool.cli.output.replies import Reply
from embtool.ops.fdo.limits import fdo_limits

DECLARATION = Declaration(watched_set=set_argument)


def command(
    path: SetArgument,
    tables: shared.TablesOption = None,
    program_key: shared.ProgramFilter = None,
    topology: shared.TopologyOption = None,
    batch_size: shared.BatchSizeOption = None,
    quantile: shared.QuantileOption = 1.0,
    headroom: shared.HeadroomOption = 1.0,
) -> Reply:
    """Give the limits to train with, from the stored statistics.

    embtool fdo limits ads.emb --headroom 1.2
    embtool fdo limits ads.emb --topology v6e-8 --quantile 0.999 --json
    """
    limits = fdo_limits(
        path,
        tables=tables or (),
        program_key=program_key,
        topology=topology,
        batch_size=batch_size,
        quantile=quantile,
        headroom=headroom,
    )
    return Reply({"limits": shared.limits_json(limits)}, shared.limits_lines(limits))
