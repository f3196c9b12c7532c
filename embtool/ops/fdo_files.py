"""`fdo import` and `fdo export`: the files of jax-tpu-embedding's FDO clients."""

import io
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from embtool.core.errors import BadInput, listed, log, unknown
from embtool.core.spreadsheets import guard
from embtool.core.target import KEEP_LAYOUT, Target
from embtool.engine.plan import Plan
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.fdo import host_files, scans
from embtool.fdo.host_files import Importer
from embtool.fdo.scans import Scan, Setup
from embtool.fdo.stored import stored_in
from embtool.ops.fdo_logs import as_file, npz_arrays
from embtool.ops.fdo_stored import check_program_key, matching, slice_layout
from embtool.ops.sets import set_root
from embtool.ops.sources import ALL, PathLike, as_list, open_source
from embtool.ops.writing import Written, check_output
from embtool.storage import fs
from embtool.storage.inputs import open_input
from embtool.storage.outputs import Output, publishing
from embtool.tableset.commit import Commit, commit
from embtool.tableset.draft import Draft


def fdo_import(
    path: PathLike,
    files: PathLike | Iterable[PathLike],
    *,
    program_key: str = "import",
    target: Target = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Store the statistics of one training run, from its files or their directories.

    The files name no slice, batch size or stacking. `target` does, if they are not the set's.
    """
    check_program_key(program_key)

    def edit(draft: Draft) -> Mapping[str, object]:
        layout = slice_layout(draft.source(), target)
        stacks = {stack.name: stack for stack in layout.stacks_of(draft.specs)}
        importers: dict[str, Importer] = {}
        by_host = _newest_by_host([Path(name) for name in as_list(files)])
        for host, file in by_host.items():
            found = host_files.by_stack(_read(file), str(file))
            if importers and found.keys() != importers.keys():
                raise BadInput(f"{file} names other stacks than the other hosts' files do.")
            for name, statistics in found.items():
                if name not in stacks:
                    error = unknown("stack", name, stacks, file)
                    raise BadInput(f"{error} If the run stacked its tables, pass --stack auto.")
                if name not in importers:
                    importers[name] = Importer(Setup.of(layout, stacks[name]))
                importers[name].add(host, statistics, str(file))
        hosts = max(importer.hosts for importer in importers.values())
        if missing := [host for host in range(hosts) if host not in by_host]:
            log.warning(
                f"the file of host {listed(missing)} is missing, of {hosts} hosts, "
                "so limits from these statistics may be too low"
            )
        imported = [importer.scan(program_key) for importer in importers.values()]
        for scan in imported:
            draft.add_sheet(scans.to_sheet(scan))
        return {
            "topology": layout.topology,
            "stacks": list(importers),
            "files": len(by_host),
            "batches": max(scan.batches for scan in imported),
            "missing_hosts": missing,
        }

    return commit(set_root(path), run, "fdo import", edit)


def _newest_by_host(paths: Sequence[Path]) -> dict[int, Path]:
    """Pick each host's newest file, as the library does: it holds all the earlier steps too."""
    if not paths:
        raise BadInput("fdo import needs a file or a directory.")
    stamped, renamed = [], []
    for path in paths:
        inside = [
            (int(match[1]), int(match[2]), file)
            for file in (path.iterdir() if path.is_dir() else [path])
            if (match := host_files.FILE_NAME.fullmatch(file.name))
        ]
        if path.is_dir() and not inside:
            raise BadInput(f"{path} holds no file named fdo_stats_HOST_TIME.npz or .csv.")
        stamped += inside
        if not inside:
            renamed.append(path)
    newest = {host: file for host, _, file in sorted(stamped)}
    named = {file for _, _, file in stamped}.intersection(paths)
    if older := sorted(named.difference(newest.values())):
        log.warning(f"left out {listed(older)}: only each host's newest file is read")
    free = (host for host in itertools.count() if host not in newest)
    return newest | dict(zip(free, renamed, strict=False))


def _read(file: Path) -> Mapping[str, np.ndarray]:
    with open_input(file) as stream:
        if not stream.head.startswith(b"PK"):
            return host_files.read_csv(stream)
        with as_file(file, stream) as path:
            return {key: rows.slice(0, rows.rows) for key, rows in npz_arrays(path).items()}


def fdo_export(
    source: PathLike,
    directory: PathLike,
    *,
    format: str = "npz",
    tables: Sequence[str] = (),
    program_key: str | None = None,
    topology: str | None = None,
    batch_size: int | None = None,
    run: Run = DEFAULT_RUN,
) -> Written:
    """Write one slice's stored statistics as a file for each host, for an FDO client to load."""
    if format not in host_files.FORMATS:
        raise unknown("FDO format", format, host_files.FORMATS)
    opened = open_source(source, ALL, everything=True)
    chosen = matching(opened, stored_in(opened), tables, program_key, topology, batch_size)
    found = _of_one_run(chosen.scans, opened)
    output = Output(Path(directory), run.force)
    if output.is_stdout or not str(directory):
        raise BadInput("fdo export writes a file for each host, so it needs a directory.")
    run.group.from_chief(lambda: check_output(output, opened.paths))
    hosts, stamp = found[0].setup.hosts, time.time_ns()

    def content(host: int) -> bytes:
        stream = io.BytesIO()
        host_files.write_host_file(stream, host_files.host_arrays(found, host, hosts), format)
        return stream.getvalue()

    if run.group.is_chief and not run.dry_run:
        with publishing([output]):
            fs.make_directories(output.staging)
            for host in range(hosts):
                fs.write_file(output.staging / f"fdo_stats_{host}_{stamp}.{format}", content(host))
    run.group.barrier()
    stacks = list(dict.fromkeys(scan.setup.stack for scan in found))
    if format == "csv" and (guarded := [name for name in stacks if guard(name) != name]):
        log.warning(
            f"a spreadsheet would run {listed(guarded)}, so an apostrophe goes before it. "
            "fdo import removes that, but CSVFileFDOClient does not: for a trainer, export npz"
        )
    plan = Plan(files=hosts, bytes=hosts * len(content(0)))
    details = {"topology": found[0].setup.topology, "batch_size": found[0].setup.batch_size}
    return Written(output.path, format, stacks, None, plan, not run.dry_run, details)


def _of_one_run(found: list[Scan], source: Source) -> list[Scan]:
    """Keep the scans of one slice and batch size, the source's own if there are several."""
    if not found:
        raise BadInput(f"{source.name} has no such FDO statistics. See: embtool fdo show")
    if layout := source.layout:
        found = [scan for scan in found if scan.setup.slice.is_on(layout)] or found
        found = [scan for scan in found if scan.setup.batch_size == layout.batch_size] or found
    runs = {f"{scan.setup.slice_name} at batch size {scan.setup.batch_size}" for scan in found}
    if len(runs) > 1:
        raise BadInput(
            f"{source.name} has statistics for {listed(sorted(runs))}. "
            "Choose with --topology and --batch-size."
        )
    return found
