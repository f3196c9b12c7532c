"""CSV with tabs between its cells. It differs only when written: `csv` reads both."""

from embtool.formats.records import record_format
from embtool.formats.records.csv import TabWriter

FORMAT = record_format("tsv", (), TabWriter, [".tsv"])
