"""Rows that are judged by tests, in the layouts of MBPP, HumanEval and open-r1."""

from typing import Any

from maxent_grpo.data.columns import as_text
from maxent_grpo.data.nested import field_values, literal
from maxent_grpo.data.table import Table


def rows_with_tests(table: Table) -> list[bool]:
    """Which rows have tests, in any of the columns that the `unit_tests` reward reads."""
    columns = [table.values(name) for name in ("tests", "test_list", "test") if name in table.columns]
    if "verification_info" in table.columns:
        # Sets of maths problems use this column too, for a gold answer.
        columns.append(field_values(table, "verification_info", ["test_cases"]))
    return [any(cells) for cells in zip(*columns, strict=True)] if columns else [False] * len(table)


def with_first_test(prompt: Any, tests: Any) -> Any:
    """MBPP's text does not say what the function is called or what it takes, so the model is shown one test."""
    tests = literal(tests)
    first = as_text(tests[0]).strip() if isinstance(tests, list) and tests else ""
    if not isinstance(prompt, str) or first in prompt:
        return prompt
    return f"{prompt.rstrip()}\nYour code should pass this test:\n{first}"
