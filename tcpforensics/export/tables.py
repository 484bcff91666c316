"""Table schemas, from which CSV, JSON, DataFrames and `docs/report.schema.json` derive.

To add a table, declare a `Table` beside the function that produces its data, in either of two forms:

- Tuples in column order, for `serialization.encode_csv_row` and `dataframes.build_row_dataframe` (see `episodes.py`).
- For millions of rows, `columns.Batch`es, for `columns.TableWriter` and `dataframes.build_dataframe` (see `events.py`).

Then add it to `TABLES` in `tests/export/test_schema.py` and run that module to regenerate the JSON Schema.
`writers.py` writes either form in every output format.
"""

from typing import NamedTuple, NewType

Category = NewType("Category", str)  # a string with few distinct values
Epoch = NewType("Epoch", float)  # Unix time, with nine decimals in CSV and JSON
STRING_TYPES = (str, str | None, Category, Category | None)


class Column(NamedTuple):
    name: str  # public; a dot denotes a nested JSON object
    type: object  # int, float, bool, str, Category, Epoch or a list; `| None` if nullable
    unit: str
    description: str


class Table:
    def __init__(self, name: str, *columns: Column) -> None:
        self.name, self.columns, self.names = name, columns, [column.name for column in columns]
        self.string_indexes = [index for index, column in enumerate(columns) if column.type in STRING_TYPES]
        self.numeric_indexes = [index for index in range(len(columns)) if index not in self.string_indexes]


FLOW_KEY = (
    Column("stream", int, "", "The connection's index, from 0."),
    Column("src", Category, "", "The sender's address and port."),
    Column("dst", Category, "", "The receiver's address and port."),
)
