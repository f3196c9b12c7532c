"""Making sense of a set's history when some of its manifests are damaged."""

import contextlib
from dataclasses import replace

from embtool.errors import Damaged, Problem, damaged
from embtool.storage.location import Location
from embtool.storage.threads import concurrently
from embtool.tableset import versions
from embtool.tableset.history import absent_stems, batch_files
from embtool.tableset.manifest import Manifest


def recovered(root: Location, version: int) -> Manifest:
    """A version's manifest, from the spare copy if its own file is damaged or a stray."""
    try:
        own = versions.manifest_at(root, version)
    except Damaged:
        if spare := _spare_for(root, version):
            return spare
        raise
    return own if _has_its_files(root, own) else _spare_for(root, version) or own


def _spare_for(root: Location, version: int) -> Manifest | None:
    with contextlib.suppress(Damaged):
        spare = versions.spare_manifest(root)
        if spare and spare.version == version and _has_its_files(root, spare):
            return spare
    return None


def _has_its_files(root: Location, manifest: Manifest) -> bool:
    """Whether all the files it names exist. False for a manifest copied from another set."""
    return not absent_stems(root, manifest.stems)


def last_known(root: Location, newest: int) -> Manifest:
    """The newest manifest, or else the last one that can be read, standing in for it.

    Nobody knows which files the versions after that one used, so all of theirs are kept.
    """
    for version in range(newest, 0, -1):
        with contextlib.suppress(Damaged):
            known = recovered(root, version)
            break
    else:
        if versions.is_pruned(root, newest):
            raise versions.pruned_meanwhile(root, newest)
        raise damaged(root, "none of its manifests can be read. Restore it from a copy.")
    if version == newest:
        return known
    unknown = {stem: newest for stem, made, _ in batch_files(root) if version < made <= newest}
    history = replace(
        known.history,
        oldest=max(known.history.oldest, versions.first_unmarked(root, version)),
        retired={**known.history.retired, **unknown},
        once={},
    )
    return replace(known, version=newest, history=history)


def damaged_manifests(root: Location, head: Manifest) -> dict[int, Problem]:
    """Of the kept versions, but for those already known to be lost."""

    def problem_of(version: int) -> Problem | None:
        try:
            if versions.manifest_at(root, version).set_id != head.set_id:
                raise damaged(versions.manifest_path(root, version), "it is another set's.")
        except Damaged as error:
            return error.problem
        return None

    history = head.history
    kept = [item for item in range(history.oldest, head.version + 1) if item not in history.lost]
    problems = zip(kept, concurrently(root.store.costs, problem_of, kept), strict=True)
    found = {version: problem for version, problem in problems if problem}
    oldest = versions.oldest_kept(root) if found else 0  # A writer may have pruned meanwhile.
    return {version: problem for version, problem in found.items() if version >= oldest}
