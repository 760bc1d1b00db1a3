"""SIGTERM and Ctrl-C ask the training process to stop, and its children know nothing of that."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_NUMBERS = (signal.SIGTERM, signal.SIGINT)
# One request often arrives twice: from the terminal or the scheduler, and again from a wrapper or a launcher.
_ECHO_SECONDS = 0.3
_ECHO_SECONDS_UNDER_A_LAUNCHER = 10.0

_displaced: dict[signal.Signals, Any] = {}  # the handlers that were there before ours
_forking = threading.local()


class StopRequest:
    """The first signal is only noted, as `number`, for the trainer to act on. A second one ends the process."""

    def __init__(self, under_launcher: bool) -> None:
        self.number: int | None = None
        self._echo_seconds = _ECHO_SECONDS_UNDER_A_LAUNCHER if under_launcher else _ECHO_SECONDS
        self._echo_until = 0.0
        self._under_launcher = under_launcher

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the signals in this block. Python allows that only in the main thread."""
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) == self._note:
            yield
            return
        self.number, outermost = None, not _displaced
        before = {number: signal.getsignal(number) or signal.SIG_DFL for number in _NUMBERS}
        if outermost:
            _displaced.update(before)
        try:
            for number in _NUMBERS:
                signal.signal(number, self._note)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            if outermost:
                _displaced.clear()

    def _note(self, number: int, frame: object) -> None:
        if self.number is None:
            self.number, self._echo_until = number, time.monotonic() + self._echo_seconds
            with suppress(OSError):  # not through `logging`, which the signal may have interrupted
                os.write(2, b"\nStopping as soon as the run can be saved. A second signal ends it at once, unsaved.\n")
        elif time.monotonic() < self._echo_until:
            if not self._under_launcher:
                self._echo_until = 0.0
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


# `multiprocessing.Pool` ends its workers with SIGTERM, so a forked worker must not keep our handler. The signals are
# blocked across the fork, or one that is sent at once would reach the child before it has put the handler back.


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NUMBERS) if _displaced else None


def _unblock() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_child() -> None:
    if _displaced:
        signal.signal(signal.SIGTERM, _displaced[signal.SIGTERM])
        # A terminal sends Ctrl-C to the workers too, and the step needs them until it ends.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        _displaced.clear()
    _unblock()


if sys.platform != "win32":
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_child)
