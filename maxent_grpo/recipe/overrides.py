"""Read `--key value` words from the command line."""

import json
import re
from typing import Any

from maxent_grpo.errors import UserError, as_user_error
from maxent_grpo.recipe.coerce import is_null, kinds_of
from maxent_grpo.recipe.yaml_text import Plain, Raw

_OPTION = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_ESCAPED = "--escaped"


def escape_words(words: list[str]) -> list[str]:
    """The words with no line break in them: one that is not all printable becomes `--escaped` and a JSON string."""
    return [part for word in words for part in ([word] if word.isprintable() else [_ESCAPED, json.dumps(word)])]


def unescape_words(words: list[str]) -> list[str]:
    """The reverse of `escape_words`."""
    remaining = iter(words)
    with as_user_error(f"{_ESCAPED} must be followed by a JSON string: ", ValueError):
        return [str(json.loads(next(remaining, ""))) if word == _ESCAPED else word for word in remaining]


def split_overrides(words: list[str]) -> dict[str, list[str]]:
    """The words that follow each `--key`. A key given twice keeps its last value, so that a wrapper can append."""
    overrides: dict[str, list[str]] = {}
    values = None
    for word in words:
        if option := _OPTION.fullmatch(word):
            values = overrides[option[1].replace("-", "_")] = [] if option[2] is None else [option[2]]
        elif values is None:
            raise UserError(f"{word.partition('=')[0]!r} is not expected here. Write an option as --key value.")
        else:
            values.append(word)
    return overrides


def is_removal(words: list[str]) -> bool:
    """Whether the words after `--key` are null. An empty word is not: it is often a shell variable that was not set."""
    return len(words) == 1 and bool(words[0]) and is_null(Plain(words[0]))


def override_value(key: str, words: list[str], annotation: Any) -> Raw:
    """The words after `--key`, as the same value would be read from a file.

    The shell has already removed the quotes, so text is taken as typed and never parsed as YAML.
    """
    kinds = kinds_of(annotation)
    if not words:
        if bool not in kinds:
            raise UserError(f"--{key} needs a value.")
        return Plain("true")
    if words == [""] and set(kinds) <= {str, type(None)}:
        return ""
    if len(words) == 1 or (words[0].startswith(("[", "{")) and (list in kinds or dict in kinds)):
        return Plain(" ".join(words))
    if list not in kinds:
        raise UserError(f"--{key} takes one value, but {len(words)} follow it. Put text with spaces in quotes.")
    return [Plain(word.removesuffix(",")) for word in words]
