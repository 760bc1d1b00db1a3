"""Turn SIGTERM and SIGINT into a stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from maxent_grpo.ranks import Ranks


@dataclass
class Signals:
    """`stopped_by` is the number of the signal that stopped the last `train()`, or None."""

    ranks: Ranks
    stopped_by: int | None = None
    _received: int | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            # Launchers pass a signal on to ranks that have had it already, so only a lone process counts a second.
            if number == signal.SIGINT and self._received and self.ranks.count == 1:
                raise KeyboardInterrupt
            self._received = self._received or number

        self.stopped_by = self._received = None
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def must_stop(self, *, stops_anyway: bool) -> bool:
        """Whether any rank has had a signal that is to end the run now."""
        received = max(self.ranks.gather([self._received or 0]))
        if not received or self.stopped_by or stops_anyway:
            return False
        self.stopped_by = received
        return True
