"""`report`: one HTML page of pictures, which needs no other file and no network."""

import os
from dataclasses import replace
from pathlib import Path

from embtool.core.errors import BadInput
from embtool.engine.group import ALONE
from embtool.engine.plan import Plan, plan_transfers
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.ops.report.histograms import Survey
from embtool.ops.sources import ALL, PathLike, Pick, open_source
from embtool.ops.writing import Written, check_output
from embtool.storage.outputs import Output, publishing

MOST_TABLES_PICTURED = 40
_PICTURE_BYTES = 16_000  # Roughly, for a dry run.


def report(
    source: PathLike, dest: PathLike, *, pick: Pick = ALL, run: Run = DEFAULT_RUN
) -> Written:
    """Write a page with a source's layout, histograms of its values, and its FDO statistics.

    It reads every row of the 40 largest picked tables once. The others are only listed.
    """
    output, opened = _output(dest, run.force), open_source(source, pick, everything=True)
    check_output(output, opened.paths)
    largest = sorted(opened.tables.values(), key=lambda table: -table.spec.nbytes)
    survey = Survey(largest[:MOST_TABLES_PICTURED])
    size = _PICTURE_BYTES * (1 + len(survey.transfers))
    if not run.dry_run:
        from embtool.ops.report.page import render

        if run.group.is_chief:
            survey.read(replace(run, group=ALONE))
            page = render(opened, survey.histograms).encode(errors="backslashreplace")
            with publishing([output]), output.stream() as stream:
                size = stream.write(page)
        size = run.group.from_chief(lambda: size)
    plan = plan_transfers(survey.transfers, run.memory) + Plan(files=1, bytes=size)
    return Written(Path(dest), "html", list(opened.tables), None, plan, not run.dry_run)


def _output(dest: PathLike, force: bool) -> Output:
    """A slip in the arguments must not put a page in place of someone's tables."""
    from embtool.formats.catalog import format_by_suffix

    path = Path(dest)
    if not os.fspath(dest) or path.is_dir() or format_by_suffix(path):
        raise BadInput(f"{os.fspath(dest)!r} is no name for a page. Write one like report.html.")
    return Output(path, force)
