"""The same rows in each kind of file."""

import csv
import io
from pathlib import Path

import pyarrow
import pyarrow.parquet

from ignite_lm.data import rows as table_rows
from ignite_lm.data.paired.reading import PAIRS

ROWS = [("café, s'il vous plaît", 'a "quoted" word'), ("two\nlines", "semi;colon"), ("NA", "007")]


OBJECTS = [{"source": source, "target": target} for source, target in ROWS]


def write(content, name="data.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def table(rows=ROWS, header=("source", "target"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows=OBJECTS):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def read_splits(source):
    return table_rows.read_splits(source, PAIRS)
