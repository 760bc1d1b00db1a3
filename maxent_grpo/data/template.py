r"""`prompt_template`. `str.format` cannot serve, as maths prompts are full of braces such as `\boxed{}`."""

import re
from collections.abc import Iterator

from maxent_grpo.data.columns import PROMPT_NAMES, as_text, column_values, fold, matching
from maxent_grpo.data.nested import split_path
from maxent_grpo.data.table import Table
from maxent_grpo.errors import UserError

_PARTS = re.compile(
    r"""
      \\[a-zA-Z]{2,}(?:\{(?!prompt\})[^{}]*\})+   # a LaTeX command: \boxed{answer} must not give the answer away
    | (?P<escaped>\{\{\}\})                       # {} as str.format would need it
    | \{\{\ *(?P<doubled>prompt)\ *\}\}
    | \{(?P<name>[^{}]*)\}
    """,
    re.VERBOSE,
)
_BARE = ("", "0")
_WITH_FORMAT = re.compile(r"(.+?)(?:![rsa]|:[<>^+]?[\d,.]*[dfges%]|:[<>^]?\d+)")


def _fields(template: str) -> Iterator[tuple[re.Match[str], str | None]]:
    for match in _PARTS.finditer(template):
        yield match, match["doubled"] or match["name"]


def field_names(template: str | None) -> frozenset[str]:
    """The folded names of the columns that a template has in braces."""
    names = [name for _, name in _fields(template or "") if name and name not in _BARE]
    return frozenset(map(fold, names + [split_path(name)[0] for name in names]))


def needs_prompt(template: str | None, table: Table) -> bool:
    """False for a template that builds the whole prompt from other columns."""
    names = field_names(template)
    return not names & set(map(fold, table.columns)) or bool(names & set(PROMPT_NAMES))


class Template:
    """A template bound to the columns of one table."""

    def __init__(self, template: str, table: Table, prompt_column: str | None, gold_column: str | None) -> None:
        self._table = table
        self._prompt_column = prompt_column
        self._gold_column = gold_column
        # Literal text, a column's values, or None for the prompt.
        self._parts: list[str | list[object] | None] = []
        named = any(name and self._is_prompt(name) for _, name in _fields(template))
        end = 0
        for match, name in _fields(template):
            self._parts.append(template[end : match.start()])
            end = match.end()
            if name is None:
                self._parts.append("{}" if match["escaped"] else match[0])
            elif name in _BARE:
                self._parts.append(match[0] if named or prompt_column is None else None)
                named = True
            else:
                self._parts.append(None if self._is_prompt(name) else self._column(name, match[0]))
        self._parts.append(template[end:])
        if all(isinstance(part, str) for part in self._parts):
            raise UserError(
                f"prompt_template: {template!r} has no place for the row, so all prompts would be the same. "
                f"Put {{prompt}} in it, or a column of {table.name} in braces: {', '.join(table.columns)}."
            )

    def fill(self, prompt: str, row: int) -> str:
        return "".join(
            prompt if part is None else part if isinstance(part, str) else as_text(part[row]) for part in self._parts
        )

    def _is_prompt(self, name: str) -> bool:
        """{question} also stands for a `problem` column, so that one template serves several benchmarks."""
        if fold(name) in ("prompt", fold(self._prompt_column or "prompt")):
            return True
        return fold(name) in PROMPT_NAMES and not matching(name, self._table.columns)

    def _column(self, name: str, as_written: str) -> str | list[object]:
        table = self._table
        base, steps = split_path(name.strip())
        if columns := [name] if name in table.columns else matching(name, table.columns):
            column = columns[0]
        elif steps and matching(base, table.columns):
            column = name.strip()
        elif (styled := _WITH_FORMAT.fullmatch(name)) and matching(split_path(styled[1])[0], table.columns):
            raise UserError(
                f"prompt_template: {as_written} has a format, but cells go in as text. Write {{{styled[1]}}}."
            )
        else:
            if base.isidentifier() and len(base) > 2:
                table.notes.append(f"prompt_template: {as_written} is no column of {table.name}, so it stays as text.")
            return as_written
        if column == self._gold_column:
            table.notes.append(f"prompt_template: {as_written} puts the gold answer into every prompt.")
        values = column_values(table, column)
        if not columns and (missing := values.count(None)):
            if missing == len(values):
                raise UserError(f"prompt_template: no row of {table.name} has {as_written}. Check it against {base}.")
            table.warnings.append(f"prompt_template: {as_written} is empty in {missing} rows of {table.name}.")
        return values
