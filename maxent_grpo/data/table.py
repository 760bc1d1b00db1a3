"""A source's rows, held by column, and their way into a `datasets.Dataset` with every value intact."""

import json
import uuid
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, Json

from maxent_grpo.errors import UserError

MAX_ROW_CHARS = 10_000_000
MAX_COLUMNS = 1_000
_MAX_ARROW_DEPTH = 8


def row_too_large(where: str) -> UserError:
    """The refusal of a row past `MAX_ROW_CHARS`."""
    return UserError(
        f"{where}: the row is larger than the limit of {MAX_ROW_CHARS:,} characters. "
        "Remove or shorten it, or look for a lost line break or closing quote."
    )


class _ExactJson(Json):
    """A column of mixed types. The parent's decoder rounds floats and refuses integers past 64 bits."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


@dataclass
class Table:
    """Columns of equal length.

    A column that was read from text is a list. One that came as Arrow stays so, and has an entry in `features`: a
    large Hub data set is then never copied out of its memory-mapped files.
    """

    name: str
    columns: dict[str, Any] = field(default_factory=dict)
    features: Features = field(default_factory=Features)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_csv: bool = False

    @classmethod
    def from_dataset(cls, name: str, dataset: Dataset) -> "Table":
        arrow = dataset.with_format("arrow")[:]
        return cls(name, {column: arrow[column] for column in arrow.column_names}, dataset.features.copy())

    @classmethod
    def from_rows(cls, name: str, rows: Iterable[dict[str, Any]]) -> "Table":
        """Rows may differ in their keys; what a row lacks is None."""
        columns: dict[str, list[Any]] = {}
        for index, row in enumerate(rows):
            if row.keys() != columns.keys():
                for key in row:
                    if key not in columns:
                        columns[key] = [None] * index
                    if len(columns) > MAX_COLUMNS:
                        raise UserError(f"{name}: more than {MAX_COLUMNS:,} columns. Give all rows the same keys.")
            for key, values in columns.items():
                values.append(row.get(key))
        return cls(name, columns)

    @classmethod
    def joined(cls, name: str, tables: list["Table"]) -> "Table":
        """One below the other, with None where a table lacks a column. Arrow columns of one type are not copied."""
        whole = cls(name)
        for column in dict.fromkeys(column for table in tables for column in table.columns):
            first, *others = (table for table in tables if column in table.columns)
            kind = first.features.get(column)
            if kind is not None and all(other.features.get(column) == kind for other in others):
                arrow_type = first.columns[column].type
                pieces = [table.columns.get(column, pa.nulls(len(table), arrow_type)) for table in tables]
                whole.columns[column], whole.features[column] = pa.chunked_array(_chunks(pieces)), kind
            else:
                parts = [table.values(column) if column in table.columns else [None] * len(table) for table in tables]
                whole.columns[column] = [value for part in parts for value in part]
        return whole

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def values(self, column: str) -> list[Any]:
        """One column as Python values."""
        if column in self.features:
            return self.features.decode_column(self.columns[column].to_pylist(), column)
        return self.columns[column]

    def put(self, column: str, values: list[Any]) -> None:
        self.columns[column] = values
        self.features.pop(column, None)

    def keep(self, columns: list[str]) -> None:
        self.columns = {column: self.columns[column] for column in columns}
        self.features = Features({column: self.features[column] for column in columns if column in self.features})

    def rename(self, old: str, new: str) -> None:
        self.columns = {new if column == old else column: values for column, values in self.columns.items()}
        self.features = Features({new if column == old else column: kind for column, kind in self.features.items()})

    def slice(self, start: int, stop: int) -> "Table":
        columns = {column: values[start:stop] for column, values in self.columns.items()}
        return replace(self, columns=columns, features=self.features.copy())

    def to_dataset(self) -> Dataset:
        arrays = {
            column: values if column in self.features else _to_arrow(values) for column, values in self.columns.items()
        }
        arrow = pa.table(arrays)
        features = Features.from_arrow_schema(arrow.schema)
        features.update({column: _ExactJson() for column, kind in features.items() if isinstance(kind, Json)})
        features.update(self.features)
        return in_memory(arrow, features)


def in_memory(arrow: pa.Table, features: Features | None = None) -> Dataset:
    """A data set with no cache files, so ranks never race and an edited file is never served stale."""
    # Left to itself, Dataset would hash every byte to name a cache that it never writes.
    return Dataset(arrow, info=DatasetInfo(features=features), fingerprint=uuid.uuid4().hex)


def _chunks(pieces: list[Any]) -> list[pa.Array]:
    return [chunk for piece in pieces for chunk in (piece.chunks if isinstance(piece, pa.ChunkedArray) else [piece])]


def _to_arrow(values: list[Any]) -> pa.Array:
    """A typed column if all values have one shape, else JSON. Arrow alone would refuse, convert or pad them."""
    shapes = set()
    for value in values:
        if value is not None:
            shapes.add(_shape(value, _MAX_ARROW_DEPTH))
            if len(shapes) > 1 or None in shapes:
                return pa.array(
                    [None if item is None else json.dumps(item, default=str) for item in values], pa.json_()
                )
    return pa.array(values)


def _shape(value: Any, depth: int) -> Hashable:
    """What Arrow needs to be equal across a column, or None for a value that it cannot hold as it is."""
    if isinstance(value, str):
        return "str"
    if isinstance(value, list):
        items = {_shape(item, depth - 1) for item in value} if depth else set()
        return (list, *items) if len(items) == 1 and None not in items else None
    if isinstance(value, dict):
        fields = [_shape(item, depth - 1) for item in value.values()] if depth else []
        return (dict, *value, *fields) if fields and None not in fields else None
    if value is None or (isinstance(value, int) and value.bit_length() > 63):
        return None
    return "float" if isinstance(value, float) else type(value).__name__
