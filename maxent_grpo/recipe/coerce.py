"""Turn the text of a value into the type of its option."""

import re
from collections.abc import Collection
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.yaml_text import Plain, Raw, parse_value

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (int, float, bool)}
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping such as {name: value}",
}
# In a free-form mapping, such as `generation_kwargs`, a value's spelling is all there is to go by.
_ANYTHING = bool | int | float | str | list | dict | None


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


def mapping(value: dict[str, Any] | str | None) -> dict[str, Any]:
    """An option that transformers also types as text, which is a mapping by the time a config is built."""
    return dict(value) if isinstance(value, dict) else {}


def coerce(key: str, raw: Raw, annotation: Any = Any) -> Any:
    """The value that `raw` means for an option of this type. `key` is for messages."""
    kinds = kinds_of(annotation)
    if Any in kinds:
        kinds = kinds_of(_ANYTHING)
    elif isinstance(raw, str) and {"{": dict, "[": list}.get(raw[:1]) in kinds:
        raw = parse_value(raw, key)
    if isinstance(raw, dict) and dict in kinds:
        return {name: coerce(f"{key}.{name}", item, *kinds[dict][1:]) for name, item in raw.items()}
    if isinstance(raw, list) and list in kinds:
        return [coerce(f"each item of {key}", item, *kinds[list]) for item in raw]
    if not isinstance(raw, str):
        raise _mismatch(key, raw, kinds)
    if NoneType in kinds and (is_null(raw) or (str not in kinds and raw.lower() == "none")):
        return None
    if is_null(raw) and raw != "None":  # None is also a word that some options take
        raise _mismatch(key, raw, kinds)
    if str in kinds:
        return _unless_text(raw, kinds)
    if (value := _scalar(raw, kinds)) is not None:
        return value
    if list not in kinds:
        raise _mismatch(key, raw, kinds)
    # A comma separates items, unless it is part of a regular expression's {m,n}.
    return coerce(key, [raw] if "{" in raw else [type(raw)(word.strip()) for word in raw.split(",")], annotation)


def _unless_text(text: str, kinds: dict[Any, Any]) -> Any:
    """Where text is allowed too, it takes a switch or digits, without quotes, to mean something else."""
    if isinstance(text, Plain) and bool in kinds and (flag := as_boolean(text)) is not None:
        return flag
    number = _scalar(text, kinds.keys() - {bool}) if isinstance(text, Plain) and re.search(r"[\d.]", text) else None
    return str(text) if number is None else number


def _scalar(text: str, kinds: Collection[Any]) -> Any:
    """The number or switch that the text spells, if `kinds` allows it; else None."""
    text = re.sub(r"(?i)^([-+]?)\.(inf|nan)$", r"\1\2", text.strip())  # YAML spells these with a dot
    if float in kinds and "." in text:
        kinds = [float]  # pydantic would also take 2.0 for an integer
    for kind in (kind for kind in _ADAPTERS if kind in kinds):
        with suppress(ValidationError):
            return _ADAPTERS[kind].validate_python(text)
    with suppress(ValidationError):  # a whole number with an exponent, such as 1e3
        return _ADAPTERS[int].validate_python(_ADAPTERS[float].validate_python(text)) if int in kinds else None
    return None


def _mismatch(key: str, raw: Raw, kinds: dict[Any, Any]) -> UserError:
    wanted = " or ".join(description for kind, description in _DESCRIPTIONS.items() if kind in kinds)
    if not wanted:
        return UserError(f"{key} cannot be set in a recipe. Set it from Python, or in accelerate's own file.")
    if isinstance(raw, str):
        return UserError(f"{key} must be {wanted}, but {'has no value' if is_null(raw) else f'is {raw[:60]!r}'}.")
    remedy = " Put text that has spaces or starts with a bracket in quotes." if str in kinds else ""
    return UserError(f"{key} must be {wanted}, but is a {'list' if isinstance(raw, list) else 'mapping'}.{remedy}")
