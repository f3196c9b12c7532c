"""`report`: one HTML page of pictures, which needs no other file and no network."""

import os

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.catalog import format_by_suffix
from embtool.ops.outputs import Written, destination_for, write_output
from embtool.ops.read.report.histograms import Histogram
from embtool.ops.sources import ALL, Pick, open_source
from embtool.storage.inputs import PathLike, locate
from embtool.storage.publishing import Output
from embtool.tables.table import PARAMETERS

_MOST_TABLES_PICTURED = 40
_PICTURE_BYTES = 16_000  # Roughly, for a dry run.


def report(
    source: PathLike, dest: PathLike, *, pick: Pick = ALL, run: Run = DEFAULT_RUN
) -> Written:
    """Write a page with a source's layout, histograms of its values, and its FDO statistics.

    It reads every row of the 40 largest picked tables once. The others are only listed.
    """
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
        largest = sorted(source.tables.values(), key=lambda table: -table.spec.nbytes)
        self._source = source
        self._histograms: dict[str, dict[str, Histogram]] = {}
        self.outputs = [output]
        self.transfers = []
        for table in largest[:_MOST_TABLES_PICTURED]:
            counts = {array: Histogram(of_norms=array == PARAMETERS) for array in table.readers}
            self._histograms[table.spec.name] = counts
            for array, reader in table.readers.items():
                self.transfers.append(Transfer.in_id_order([reader], counts[array].add_block))
        self.nbytes = _PICTURE_BYTES * (1 + len(self.transfers))

    def finish(self, group: Group) -> None:
        from embtool.ops.read.report.page import render  # It imports matplotlib.

        page = render(self._source, self._histograms).encode(errors="backslashreplace")
        self.nbytes = self.outputs[0].stream().write(page)
