"""When the Hub answers 429, wait as long as it says, within a limit."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

logger = logging.getLogger(__name__)
T = TypeVar("T")

LONGEST_WAIT = 600.0  # seconds, in all, for one request
_WAITS_WITHOUT_A_HEADER = (1.0, 4.0, 15.0)


def causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *causes(error.__cause__)]


def hub_answer(error: BaseException) -> HfHubHTTPError | None:
    """The Hub's refusal that led to an error, which the client may have wrapped."""
    return next((cause for cause in causes(error) if isinstance(cause, HfHubHTTPError)), None)


def seconds_to_reset(error: BaseException) -> float | None:
    """How long a 429 asks us to wait, if it says so."""
    answer = hub_answer(error)
    if answer is None or answer.response.status_code != 429:
        return None
    limit, after = parse_ratelimit_headers(answer.response.headers), answer.response.headers.get("Retry-After", "")
    if limit is not None and limit.remaining == 0:  # the header comes with every answer, whatever the cause
        return limit.reset_in_seconds
    if after.isdecimal():
        return int(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0.0)
    return None


def patiently(call: Callable[[], T], waits_without_a_header: tuple[float, ...] = _WAITS_WITHOUT_A_HEADER) -> T:
    """Make the call, and again after each 429, until the waits would come to more than `LONGEST_WAIT`."""
    waited, defaults = 0.0, iter(waits_without_a_header)
    while True:
        try:
            return call()
        except (HfHubHTTPError, OSError, RuntimeError) as error:
            if (answer := hub_answer(error)) is None or answer.response.status_code != 429:
                raise
            asked = seconds_to_reset(error)
            wait = next(defaults, None) if asked is None else asked + 1  # the header is rounded down
            if wait is None or waited + wait > LONGEST_WAIT:
                raise
        logger.warning("The Hub answered 429, too many requests. Trying again in %g s.", wait)
        time.sleep(wait)
        waited += wait
