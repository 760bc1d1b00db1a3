"""Fields inside a column, written as `reward_model.ground_truth` or `choices[0]`."""

import ast
import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maxent_grpo.data.table import Table

_PATH = re.compile(r"""([^.\[\]]+)((?:\.[^.\[\]]+|\[[^\[\]]+\])+)""")
_STEP = re.compile(r"""\.([^.\[\]]+)|\[\s*["']?([^\[\]]+?)["']?\s*\]""")
_NARROW_FLOATS = {pa.float32(): np.float32, pa.float16(): np.float16}


def split_path(name: str) -> tuple[str, list[str]]:
    """The column, and the keys or indices that lead from it to the field."""
    if not (path := _PATH.fullmatch(name)):
        return name, []
    return path[1], [key or index for key, index in _STEP.findall(path[2])]


def literal(cell: Any) -> Any:
    """The list or mapping that a cell holds as text, in JSON or as pandas writes it. Anything else stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def field_values(table: Table, column: str, steps: list[str] | None = None) -> list[Any]:
    """A column, or a field inside it, with None where a row lacks it.

    A float32 is given as the shortest number that has its bits: 0.1, where Python would see 0.10000000149011612.
    """
    values, steps = None, list(steps or [])
    if column in table.features:
        arrow = table.columns[column]
        while steps and pa.types.is_struct(arrow.type) and steps[0] in arrow.type.names:
            arrow = pc.struct_field(arrow, [steps.pop(0)])
        kind = arrow.type
        while pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            kind = kind.value_type
        if kind in _NARROW_FLOATS:
            values = _shortest(arrow.to_pylist(), _NARROW_FLOATS[kind])
        elif arrow is not table.columns[column]:
            values = arrow.to_pylist()
    values = table.values(column) if values is None else values
    for step in steps:
        values = [_inside(literal(value), step) for value in values]
    return values


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return value.get(step)
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return None


def _shortest(value: Any, width: type) -> Any:
    if isinstance(value, list):
        return [_shortest(item, width) for item in value]
    return None if value is None else float(str(width(value)))
