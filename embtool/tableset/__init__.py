"""Table sets: the only code that knows their format. All else goes through `TableSet`."""

from embtool.tableset.commit import Commit
from embtool.tableset.draft import Draft
from embtool.tableset.manifest import FORMAT as FORMAT_VERSION
from embtool.tableset.snapshot import DiskUse, SetSource, Snapshot
from embtool.tableset.tableset import LogEntry, TableSet

__all__ = [
    "FORMAT_VERSION",
    "Commit",
    "DiskUse",
    "Draft",
    "LogEntry",
    "SetSource",
    "Snapshot",
    "TableSet",
]
