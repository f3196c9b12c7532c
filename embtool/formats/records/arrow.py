"""A table as an Arrow file or stream, with the columns that Parquet may have. It is only read."""

from embtool.containers.kinds import Kind
from embtool.formats.records import record_format

FORMAT = record_format("arrow", {Kind.ARROW_FILE, Kind.ARROW_STREAM})
