"""Change attributes for the length of a block: how this package steers code that it wraps."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def swapped(target: object, **values: object) -> Iterator[None]:
    """Set instance attributes, which also hide methods of the same name, and put everything back afterwards.

    A name that the target lacks, or that is a property, is refused: setting it would steer nothing, in silence.
    """
    for name in values:
        if not hasattr(target, name) or isinstance(getattr(type(target), name, None), property):
            raise AttributeError(f"{type(target).__name__} has no attribute {name!r} that can be swapped.")
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
