"""End a completion with the token that completes a stop string."""

from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

from maxent_grpo.policies.stops import Stop, Watcher
from maxent_grpo.rewards.replies import ReplyDecoder


class StringStop(Stop):
    """The string stays in the completion, with the rest of its last token. The prompt's text does not count."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._decode = ReplyDecoder(tokenizer, marks=" ".join(strings))
        self._strings = strings
        # A token holds at least one byte. One more is read, since a decoder may drop the first token's space.
        self._window = max(len(string.encode()) for string in strings) + 1
        self._can_end = cache(self._holds_a_last_character)

    def watch(self) -> Watcher:
        recent: deque[int] = deque(maxlen=self._window)

        def ends(token: int) -> bool:
            recent.append(token)
            if not self._can_end(token):
                return False
            now, before = self._decode(list(recent)), self._decode(list(recent)[:-1])
            return any(now.count(string) > before.count(string) for string in self._strings)

        return ends

    def ends(self, ids: Sequence[int]) -> bool:
        return super().ends(ids[-self._window :])

    def _holds_a_last_character(self, token: int) -> bool:
        """Decoded alone, a token may lose its space, and a part of a character is U+FFFD."""
        text = f" {self._decode([token])}"
        return "\ufffd" in text or any(string[-1] in text for string in self._strings)
