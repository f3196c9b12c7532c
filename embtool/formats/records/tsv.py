"""CSV with tabs between its cells. It differs only when written: `csv` reads both."""

from dataclasses import replace

from embtool.formats.records import csv
from embtool.formats.records.encoding import with_gzip

FORMAT = replace(
    csv.FORMAT, name="tsv", write=csv.TabWriter, suffixes=with_gzip(".tsv"), specificity=-5
)
