"""`fdo import` and `fdo export`: the files of jax-tpu-embedding's FDO clients."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import TypedDict

from embtool.containers.detect import open_container
from embtool.containers.spelling import guard
from embtool.engine.group import Group
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log, unknown
from embtool.fdo.statistics import host_files, scans
from embtool.fdo.statistics.host_files import Importer
from embtool.fdo.statistics.scans import Scan, Setup
from embtool.layout.target import KEEP_LAYOUT
from embtool.ops.fdo.selection import open_statistics, slice_layout
from embtool.ops.outputs import Written, destination_for, write_output
from embtool.ops.shorthands import TargetLike, as_target
from embtool.ops.sources import as_list, set_to_change
from embtool.storage.inputs import PathLike, locate
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.tables.table import check_name
from embtool.tableset import Commit, Draft


class Imported(TypedDict):
    topology: str | None
    stacks: list[str]
    files: int
    batches: int
    missing_hosts: list[int]


class Exported(TypedDict):
    topology: str | None
    batch_size: int | None


def fdo_import(
    path: PathLike,
    files: PathLike | Iterable[PathLike],
    *,
    program_key: str = "import",
    target: TargetLike = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Commit[Imported]:
    """Store the statistics of one training run, from its files or their directories.

    The files name no slice, batch size or stacking. `target` does, if they are not the set's.
    """
    target = as_target(target)
    check_name(program_key, "program")

    def edit(draft: Draft) -> Imported:
        layout = slice_layout(draft.source(), target)
        stacks = {stack.name: stack for stack in layout.stacks_of(draft.specs)}
        importers: dict[str, Importer] = {}
        by_host = _newest_by_host([locate(name).pinned() for name in as_list(files)])
        draft.depends_on(by_host.values())
        for host, file in by_host.items():
            with open_container(file) as opened:
                found = host_files.read_host_file(opened)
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

    return set_to_change(path).commit(run, "fdo import", edit)


def _newest_by_host(paths: Sequence[Location]) -> dict[int, Location]:
    """Pick each host's newest file, as the library does: it holds all the earlier steps too."""
    if not paths:
        raise BadInput("fdo import needs a file or a directory.")
    stamped, renamed = [], []
    for path in paths:
        files = [path / name for name in path.names()] if path.is_folder() else [path]
        matches = ((host_files.FILE_NAME.fullmatch(file.name), file) for file in files)
        if found := [(int(match[1]), int(match[2]), file) for match, file in matches if match]:
            stamped += found
        elif path.is_folder():
            raise BadInput(f"{path} holds no file named fdo_stats_HOST_TIME.npz or .csv.")
        else:
            renamed.append(path)
    newest = {host: file for host, _, file in sorted(stamped, key=lambda item: item[:2])}
    named = {file for _, _, file in stamped}.intersection(paths)
    if older := sorted(map(str, named.difference(newest.values()))):
        log.warning(f"left out {listed(older)}: only each host's newest file is read")
    # A file whose name tells no host is that of the first host without one.
    free = (host for host in itertools.count() if host not in newest)
    return newest | dict(zip(free, renamed, strict=False))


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
) -> Written[Exported]:
    """Write one slice's stored statistics as a file for each host, for an FDO client to load."""
    if format not in host_files.FORMATS:
        raise unknown("FDO format", format, host_files.FORMATS)
    opened, chosen = open_statistics(source, tables, program_key, topology, batch_size)
    found = _of_one_run(chosen.scans, opened)
    destination = destination_for(directory, run)
    if destination.path.is_standard_stream:
        raise BadInput("fdo export writes a file for each host, so it needs a directory.")
    plan = write_output(_HostFiles(found, format, destination.folder()), opened.paths, run)
    stacks = list(dict.fromkeys(scan.setup.stack for scan in found))
    if format == "csv" and (guarded := [name for name in stacks if guard(name) != name]):
        log.warning(
            f"a spreadsheet would run {listed(guarded)}, so an apostrophe goes before it. "
            "fdo import removes that, but CSVFileFDOClient does not: for a trainer, export npz"
        )
    details = Exported(topology=found[0].setup.topology, batch_size=found[0].setup.batch_size)
    return Written(
        locate(directory).for_result(), format, stacks, None, plan, not run.dry_run, details
    )


class _HostFiles(Sink):
    def __init__(self, found: list[Scan], format: str, output: Output) -> None:
        self._scans = found
        self._format = format
        self.outputs = [output]
        self.files = found[0].setup.hosts
        self.nbytes = self.files * len(host_files.host_file(found, 0, format))

    def finish(self, group: Group) -> None:
        folder, stamp = self.outputs[0].staging, time.time_ns()
        for host in range(self.files):
            content = host_files.host_file(self._scans, host, self._format)
            (folder / f"fdo_stats_{host}_{stamp}.{self._format}").write(content)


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
