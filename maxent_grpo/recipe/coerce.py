"""Turn the text of a value into the type of its option."""

import re
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.yaml_text import Plain, Raw, parse_value

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_LONGEST_NUMBER = 100
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping such as {name: value}",
}


def kinds_of(annotation: Any) -> dict[Any, tuple[Any, ...]]:
    """The members of a type, each with its parameters: `list[int] | None` gives {list: (int,), NoneType: ()}."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return {kind: args for member in get_args(annotation) for kind, args in kinds_of(member).items()}
    if origin is Literal:
        return {type(value): () for value in get_args(annotation)}
    return {origin or annotation: get_args(annotation)}


def is_null(raw: Raw) -> bool:
    return isinstance(raw, Plain) and raw in _NULLS


def as_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.lower())


def coerce(key: str, raw: Raw, annotation: Any) -> Any:
    """The value that `raw` means for an option of this type. `key` is for messages."""
    kinds = kinds_of(annotation)
    if Any in kinds:
        return _untyped(raw)
    if isinstance(raw, str) and any(
        kind in kinds and raw.startswith(mark) for kind, mark in ((dict, "{"), (list, "["))
    ):
        raw = parse_value(raw, key)
    if isinstance(raw, dict) and dict in kinds:
        item_type = kinds[dict][1] if kinds[dict] else Any
        return {name: coerce(f"{key}.{name}", item, item_type) for name, item in raw.items()}
    if isinstance(raw, list) and list in kinds:
        return [coerce(f"each item of {key}", item, kinds[list][0] if kinds[list] else Any) for item in raw]
    if isinstance(raw, str):
        return _scalar(key, raw, kinds)
    raise _mismatch(key, raw, kinds)


def unquoted(value: Any) -> Any:
    """What text would have meant without its quotes. Other values stay."""
    return _untyped(Plain(value)) if isinstance(value, str) else value


def _scalar(key: str, text: str, kinds: dict[Any, tuple[Any, ...]]) -> Any:
    if NoneType in kinds and (is_null(text) or (str not in kinds and text.lower() == "none")):
        return None
    if is_null(text) and text != "None":  # None is also a word that some options take
        raise _mismatch(key, text, kinds)
    if str in kinds and not isinstance(text, Plain):
        return text
    if bool in kinds and (flag := as_boolean(text)) is not None:
        return flag
    if (number := _number(text.strip(), kinds)) is not None:
        return number
    if str in kinds:
        return str(text)
    if bool in kinds and text in ("0", "1"):
        return text == "1"
    if list in kinds:
        # A comma separates items, unless it is part of a regular expression's {m,n}.
        words = [text] if "{" in text else [type(text)(word.strip()) for word in text.split(",")]
        return [coerce(f"each item of {key}", word, kinds[list][0] if kinds[list] else Any) for word in words]
    raise _mismatch(key, text, kinds)


def _number(text: str, kinds: dict[Any, tuple[Any, ...]]) -> int | float | None:
    if len(text) > _LONGEST_NUMBER:
        return None
    if float in kinds and _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if not _NUMBER.fullmatch(text):
        return None
    if int in kinds and _INTEGER.fullmatch(text):
        return int(text)
    if float in kinds:
        return float(text)
    exact = Decimal(text)
    return int(exact) if int in kinds and exact == int(exact) else None


def _untyped(raw: Raw) -> Any:
    """A value inside a free-form mapping, such as `generation_kwargs`: its spelling is all there is to go by."""
    if isinstance(raw, dict):
        return {name: _untyped(item) for name, item in raw.items()}
    if isinstance(raw, list):
        return [_untyped(item) for item in raw]
    return _scalar("", raw, dict.fromkeys((NoneType, bool, int, float, str), ()))


def _mismatch(key: str, raw: Raw, kinds: dict[Any, tuple[Any, ...]]) -> UserError:
    wanted = " or ".join(description for kind, description in _DESCRIPTIONS.items() if kind in kinds)
    if not wanted:
        return UserError(f"{key} cannot be set in a recipe. Set it from Python, or in accelerate's own file.")
    if isinstance(raw, str):
        found = "has no value" if is_null(raw) else f"is {raw[:60]!r}"
        return UserError(f"{key} must be {wanted}, but {found}.")
    remedy = " Put text that has spaces or starts with a bracket in quotes." if str in kinds else ""
    return UserError(f"{key} must be {wanted}, but is a {'list' if isinstance(raw, list) else 'mapping'}.{remedy}")
