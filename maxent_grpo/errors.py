"""The errors that a user can mend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in options, data or user code. The command line prints it without a traceback and exits with 2."""


class RunError(RuntimeError):
    """A run that cannot go on, as on a full disk. The command line prints it without a traceback and exits with 1."""


@contextmanager
def as_user_error(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raise these kinds of error, such as a library's refusal of an option, as a user's error that starts so."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{prefix}{error}") from error


def not_a_choice(key: str, value: object, choices: Iterable[str]) -> UserError:
    """The error for a value outside a fixed set: it names the nearest choice, then all of them."""
    names = list(choices)
    nearest = get_close_matches(str(value), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"{key}: {value!r} is not known.{hint} The choices are: {', '.join(names)}.")
