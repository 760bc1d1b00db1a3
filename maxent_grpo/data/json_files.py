"""JSON and JSONL files. The content decides how a file is read, since either extension is used for both."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxent_grpo.data.columns import TypedFloat, fold
from maxent_grpo.data.table import MAX_ROW_CHARS, row_too_large
from maxent_grpo.errors import UserError

# White space, commas, the marks of joined files, comments, and the fence of a file pasted from Markdown.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a]+|//.*|```\w*)*+")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# With one backslash these are valid JSON, for a control character and the rest of the word.
_SWALLOWED_LATEX = re.compile(r"\\(?<!\\\\)(?:frac|boxed|begin|binom|beta|times|text|theta|right)\b")


def read_json(path: Path, text: str, prompt_names: set[str], notes: list[str]) -> Iterator[dict[str, Any]]:
    """The objects of a file: one after another, in an array, or wrapped in a single object."""
    if latex := _SWALLOWED_LATEX.search(text):
        notes.append(
            f"{_where(path, text, latex.start())}: JSON reads {latex[0]} as a control character and "
            f"{latex[0][2:]!r}. If it is LaTeX, write \\{latex[0]}."
        )
    for row, start, end in _objects(path, text):
        alone = _BETWEEN_ROWS.fullmatch(text, end) and _BETWEEN_ROWS.fullmatch(text, 0, start)
        if alone and (wrapped := _unwrap(row, prompt_names)):
            yield from wrapped
        elif end - start > MAX_ROW_CHARS:
            raise row_too_large(_where(path, text, start))
        elif row:
            yield row


def _where(path: Path, text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"{path}, line {line}"


def _number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value is not result[key] and value != result[key]:
                raise ValueError(f"the key {key!r} is there twice, with two values")
    return result


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def _objects(path: Path, text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each top-level object, or each one of a top-level array, with where it starts and ends."""
    position, in_array = 0, False
    while (gap := _BETWEEN_ROWS.match(text, position)) and (start := gap.end()) < len(text):
        if text[start] == ("]" if in_array else "["):
            position, in_array = start + 1, not in_array
        elif text[start] == "{":
            row, position = _decode(path, text, start)
            yield row, start, position
        else:
            raise UserError(
                f"{_where(path, text, start)}: a row must be a JSON object, but this begins with "
                f'{text[start : start + 30].splitlines()[0]!r}. Write it as {{"prompt": "...", "answer": "..."}}.'
            )
    if in_array:
        raise UserError(f"{_where(path, text, position)}: the array is never closed. Is the file cut short?")


def _decode(path: Path, text: str, start: int) -> tuple[dict[str, Any], int]:
    position = start
    try:
        row, end = _DECODER.raw_decode(text, start)
        if _SURROGATE_ESCAPE.search(text, start, end):
            json.dumps(row, ensure_ascii=False).encode()
        return row, end
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        # A JSONL line that is cut short is noticed only on the next one. An indented object spans lines by design.
        if text.startswith("{\n", start) and not text.startswith("{", start + 2):
            position = error.pos
    except UnicodeEncodeError:
        cause = "a \\u escape holds half of a character"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error).partition(";")[0]
    raise UserError(f"{_where(path, text, position)}: the row is not valid JSON ({cause}). Mend or remove it.")


def _unwrap(document: dict[str, Any], prompt_names: set[str]) -> list[dict[str, Any]] | None:
    """The rows of `{"data": [...]}` or of a table stored by column, as pandas writes it. None for a single row."""
    prompts = next((value for key, value in document.items() if fold(key) in prompt_names), None)
    if prompts is None:
        tables = [value for value in document.values() if isinstance(value, list) and value and _all(dict, value)]
        return tables[0] if len(tables) == 1 and "role" not in tables[0][0] else None
    columns = list(document.values())
    if _all(dict, columns) and all(column.keys() == prompts.keys() for column in columns):
        return [{key: column[index] for key, column in document.items()} for index in prompts]
    if _all(list, columns) and not _all(dict, prompts) and len(set(map(len, columns))) == 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _all(kind: type, values: list[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)
