from collections.abc import Iterator
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import SetArgument
from embtool.cli.output.replies import Reply, table
from embtool.errors import listed
from embtool.ops.history import log
from embtool.tableset import LogEntry

DECLARATION = Declaration(Section.HISTORY, watched_set=set_argument)


def command(
    path: SetArgument,
    limit: Annotated[int | None, usage("--limit -n N", "Only the newest N.")] = None,
) -> Reply:
    """List the versions that a set keeps, newest first.

    embtool log ads.emb
    """
    entries = log(path, limit=limit)
    rows = ((item.version, item.time, item.command, " ".join(_notes(item))) for item in entries)
    data = {"versions": [vars(entry) for entry in entries]}
    return Reply(data, table(("version", "time", "command", "details"), rows))


def _notes(entry: LogEntry) -> Iterator[str]:
    if entry.damage:
        yield "DAMAGED; rollback can restore it:" if entry.command else "DAMAGED"
    for key, value in entry.details.items():
        if text := _brief(key, value):
            yield f"{key}={text}"
    if entry.once:
        yield f"once={entry.once!r}"


def _brief(key: str, value: object) -> str:
    if key == "layout" and isinstance(value, dict):
        return value["topology"] or f"{value['strategy']}:{value['shards']}"
    if isinstance(value, list | dict):
        names = (item.get("name", "") if isinstance(item, dict) else item for item in value)
        return listed(filter(None, names), 3).replace(", ", ",")
    return "" if value is None else str(value)
