"""`report`: one HTML page of findings, which needs no other file and no network."""

import os

from embtool.engine.group import Group
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.catalog import format_by_suffix
from embtool.ops.outputs import Written, destination_for, write_output
from embtool.ops.read.report.survey import Survey
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, open_source
from embtool.storage.inputs import PathLike, locate
from embtool.storage.publishing import Output

_MOST_TABLES_PICTURED = 40
_PICTURE_BYTES = 16_000  # Roughly, for a dry run.


def report(
    source: PathLike, dest: PathLike, *, pick: PickLike = ALL, run: Run = DEFAULT_RUN
) -> Written:
    """Write a page on a source: limits exceeded, unhealthy rows, fit by slice, layout and values.

    It reads every row of the picked tables once.
    """
    pick = as_pick(pick)
    # A slip in the arguments must not put a page in place of someone's tables.
    if not dest or locate(dest).is_folder() or format_by_suffix(locate(dest)):
        raise BadInput(f"{os.fspath(dest)!r} is no name for a page. Write one like report.html.")
    opened = open_source(source, pick, everything=True)
    plan = write_output(_Page(opened, destination_for(dest, run).file()), opened.paths, run)
    return Written(
        locate(dest).for_result(), "html", list(opened.tables), None, plan, not run.dry_run
    )


class _Page(Sink):
    def __init__(self, source: Source, output: Output) -> None:
        largest = sorted(source.tables, key=lambda name: -source.tables[name].spec.nbytes)
        pictured = set(largest[:_MOST_TABLES_PICTURED])
        self._source = source
        self._surveys = {
            name: Survey(table, with_histograms=name in pictured)
            for name, table in source.tables.items()
        }
        self.outputs = [output]
        self.transfers = [item for survey in self._surveys.values() for item in survey.transfers]
        self.nbytes = _PICTURE_BYTES * (1 + len(pictured))

    def finish(self, group: Group) -> None:
        from embtool.ops.read.report.page import render  # It imports matplotlib.

        page = render(self._source, self._surveys).encode(errors="backslashreplace")
        self.nbytes = self.outputs[0].stream().write(page)
