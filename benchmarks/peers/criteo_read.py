"""Read the id columns of a Criteo log as strings, with pyarrow's defaults.

criteo_read.py LOG.tsv INTEGER_COLUMNS ID_COLUMNS
"""

import sys

import pyarrow as pa
import pyarrow.csv

integers, ids = map(int, sys.argv[2:])
names = [str(position) for position in range(integers + ids)]
wanted = dict.fromkeys(names[integers:], pa.string())
pyarrow.csv.read_csv(
    sys.argv[1],
    pyarrow.csv.ReadOptions(column_names=names),
    pyarrow.csv.ParseOptions(delimiter="\t"),
    pyarrow.csv.ConvertOptions(include_columns=list(wanted), column_types=wanted),
)
