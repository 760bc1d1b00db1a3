"""Gather the faults of checks that do not depend on each other, to report them together."""

from collections.abc import Iterator
from contextlib import contextmanager

from maxent_grpo.errors import UserError


class Faults(UserError):
    """Several of a user's mistakes, one to a line."""

    def __init__(self, messages: list[str]) -> None:
        self.messages = list(dict.fromkeys(messages))
        super().__init__("\n".join(self.messages))


@contextmanager
def noting_faults(messages: list[str]) -> Iterator[None]:
    """Add a user's error to `messages`, and go on."""
    try:
        yield
    except UserError as error:
        messages += error.messages if isinstance(error, Faults) else [str(error)]
