"""Read a row's tests from the columns in which data sets publish them."""

import ast
import json
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from maxent_grpo.errors import UserError
from maxent_grpo.sandbox.suites import Assertions, InputsAndOutputs, Suite

TEST_COLUMNS = ("tests", "test_list", "test", "verification_info")
COLUMNS = (*TEST_COLUMNS, "test_setup_code", "test_imports", "entry_point")
NO_TESTS = (
    "Code rewards need tests. Give the data a column `tests` (a list of assertions, or one text), MBPP's `test_list`, "
    "HumanEval's `test` with `entry_point`, or open-r1's `verification_info`."
)


def suite_of(row: Mapping[str, Any]) -> Suite | None:
    """The tests in the first of `TEST_COLUMNS` that holds any, or None for a row without tests."""
    for column in TEST_COLUMNS[:-1]:
        if cases := _texts(row, column):
            entry_point = row.get("entry_point")
            # HumanEval's tests define `check` and leave the call to whoever runs them.
            if entry_point and re.search(r"^def check\(", cases[-1], re.MULTILINE):
                cases[-1] += f"\n\ncheck({entry_point})"
            return Assertions(tuple(cases), "\n".join(_texts(row, "test_imports") + _texts(row, "test_setup_code")))
    return _inputs_and_outputs(row.get("verification_info"))


def _texts(row: Mapping[str, Any], column: str) -> list[str]:
    value = _cell(row.get(column))
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | None) for item in items):
        raise UserError(f"The column {column} must hold Python, as one text or a list of texts, not {value!r:.80}.")
    return [textwrap.dedent(item) for item in items if item and item.strip()]


def _cell(value: Any) -> Any:
    """A CSV file holds a list or a mapping as text, written by JSON's rules or by Python's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return read(value.strip())
    return None if value != value else value  # pandas writes NaN for an empty cell


def _inputs_and_outputs(cell: Any) -> InputsAndOutputs | None:
    if not (info := _cell(cell)):
        return None
    if not isinstance(info, Mapping) or "test_cases" not in info:
        raise UserError(f"verification_info must be a mapping with `language` and `test_cases`, not {info!r:.80}.")
    if not (cases := _cell(info["test_cases"])):
        return None
    if not str(info.get("language") or "python").lower().startswith("py"):
        raise UserError(f"verification_info: only Python is run, not {info['language']!r}. Drop the other rows.")
    for case in cases:
        texts = isinstance(case, Mapping) and all(isinstance(case.get(key), str) for key in ("input", "output"))
        if not texts or case.get("fn_name"):
            raise UserError(
                "verification_info: each test case needs the texts `input` and `output`, for standard input and "
                f"output, not {case!r:.120}. Write calls of a function as assertions in a column `tests`."
            )
    return InputsAndOutputs(tuple((case["input"], case["output"]) for case in cases))
