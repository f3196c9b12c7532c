"""A table as JSON Lines, with an object for each row. It is only read."""

from embtool.containers.kinds import Kind
from embtool.formats.records import record_format

FORMAT = record_format("jsonl", {Kind.JSON_LINES})
