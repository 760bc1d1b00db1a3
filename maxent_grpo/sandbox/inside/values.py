"""The kinds of data that are copied between the tests and the program. A copy carries no behaviour of its sender."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
BUILT_IN_TYPES = {kind.__name__: kind for kind in (*ATOMS, list, tuple, set, frozenset, dict, object)}


def _items(value: Any) -> tuple[Any, ...]:
    return (tuple(value),)


def _pairs(value: Any) -> tuple[Any, ...]:
    return (tuple(value.items()),)


def _fields(names: str) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(getattr(value, name) for name in names.split())


# For each type, the arguments with which its constructor makes an equal value.
_ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.list": _items,
    "builtins.set": _items,
    "builtins.frozenset": _items,
    "builtins.dict": _pairs,
    "builtins.bytearray": lambda value: (bytes(value),),
    "builtins.range": _fields("start stop step"),
    "builtins.slice": _fields("start stop step"),
    "array.array": lambda value: (value.typecode, tuple(value)),
    "collections.Counter": lambda value: (dict(value),),
    "collections.OrderedDict": _pairs,
    "collections.defaultdict": lambda value: (value.default_factory, *_pairs(value)),
    "collections.deque": lambda value: (tuple(value), value.maxlen),
    "datetime.date": _fields("year month day"),
    "datetime.datetime": _fields("year month day hour minute second microsecond tzinfo"),
    "datetime.time": _fields("hour minute second microsecond tzinfo"),
    "datetime.timedelta": _fields("days seconds microseconds"),
    "datetime.timezone": lambda value: (value.utcoffset(None),),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": _fields("numerator denominator"),
    "numpy.ndarray": lambda value: (tuple(value.ravel().tolist()), value.dtype.str, value.shape),
}


def take_apart(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The name of a value's type and what `put_together` needs, or None for a value that is not copied."""
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    return (name, _ARGUMENTS[name](value)) if name in _ARGUMENTS else None


def put_together(name: str, arguments: tuple[Any, ...]) -> Any:
    if name not in _ARGUMENTS:
        raise TypeError(f"{name} is not copied")
    module, kind = name.split(".")
    if name == "numpy.ndarray":
        return __import__(module).array(*arguments[:2]).reshape(arguments[2])
    return getattr(__import__(module), kind)(*arguments)


def refill(container: Any, changed: Any) -> None:
    """Give a container the contents of its copy, which the other side has changed in place."""
    if not hasattr(container, "clear"):
        container[:] = changed
        return
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(changed)


def without_numpy(value: Any) -> Any:
    """A NumPy scalar as Python's own; any other value as it is."""
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and issubclass(type(value), numpy.generic) else value


def plain(value: Any) -> Any:
    """The built-in value that an object stands for, as a tuple for a named tuple. None if there is none."""
    import numbers
    from collections import abc

    if isinstance(value, str):
        return str.__str__(value)
    bases: list[tuple[Any, Any]] = [(bytes, bytes), (list, list), (tuple, tuple), (abc.Mapping, dict), (abc.Set, set)]
    bases += [(numbers.Integral, int), (numbers.Real, float)]
    return next((convert(value) for base, convert in bases if isinstance(value, base)), None)
