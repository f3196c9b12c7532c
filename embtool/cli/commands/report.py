from typing import Annotated

from embtool.cli.declarations import Declaration, Section, source_if_set, usage
from embtool.cli.flags import PickFromSource, SourceArgument, Writing
from embtool.cli.output.replies import Reply, written_reply
from embtool.errors import BadInput
from embtool.ops.read.report.report import report

DECLARATION = Declaration(Section.READ, watched_set=source_if_set)


def command(
    source: SourceArgument,
    dest: Annotated[str, usage("OUT.html", "A new file, or - for stdout.")],
    pick: PickFromSource,
    run: Writing,
    as_json: bool,
) -> Reply:
    """Write one page on limits, unhealthy rows, fit and values.

    embtool report ads.emb ads.html
    """
    if dest == "-" and as_json and not run.dry_run:
        raise BadInput("stdout cannot take both the page and --json.")
    return written_reply(report(source, dest, pick=pick, run=run))
