"""End a completion with the token that closes its first boxed answer."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from maxent_grpo.policies.stops import Stop, Watcher
from maxent_grpo.rewards.boxes import BoxScanner, first_box_end


class BoxStop(Stop):
    """A row's text is decoded once, in pieces that each end with a closing brace."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._closing_braces = cache(lambda token: self._text([token]).count("}"))

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def ends(self, ids: Sequence[int]) -> bool:
        return bool(ids and self._closing_braces(ids[-1])) and first_box_end(self._text(list(ids))) is not None

    def watch(self) -> Watcher:
        scanner, unread, braces_read = BoxScanner(), list[int](), 0

        def ends_with(token: int) -> bool:
            nonlocal unread, braces_read
            unread.append(token)
            if not (braces := self._closing_braces(token)):
                return False
            # The token that ended the last piece is decoded again, for whatever follows its last brace.
            text = self._text(unread).split("}", braces_read)[-1]
            unread, braces_read = [token], braces
            return scanner.has_box_after(text[: text.rfind("}") + 1])

        return ends_with
