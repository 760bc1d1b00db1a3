r"""Find `\boxed{...}` in one pass over the text, however deep or unbalanced its braces."""

import re
from typing import NamedTuple

BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")
# An escaped brace is matched so that it is skipped: `\boxed{\{1\}}` and `\left\{ x \right.` both balance.
_TOKEN = re.compile(rf"(?P<box>{BOX_OPENING.pattern})|\\\\(?!boxed)|\\[{{}}]|[{{}}]")
_EMPTY = re.compile(r"\s*\}")


class Span(NamedTuple):
    """A marked answer: `text[start:end]` with its mark, and `text[first:last]` without."""

    start: int
    end: int
    first: int
    last: int

    def content(self, text: str) -> str:
        return text[self.first : self.last].strip()


def find_boxes(text: str) -> list[Span]:
    """Every balanced box that holds something, in the order in which they open."""
    opening = BOX_OPENING.search(text)
    if opening is None:
        return []
    boxes = []
    unclosed: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text, opening.start()):
        if token["box"] or token[0] == "{":
            unclosed.append(token)
        elif token[0] == "}" and unclosed:
            opening = unclosed.pop()
            if opening["box"] and not _EMPTY.match(text, opening.end()):
                boxes.append(Span(opening.start(), token.end(), opening.end(), token.start()))
    return sorted(boxes)


def first_box_end(text: str) -> int | None:
    """The index just past the brace that closes the first box, or None while no box has closed."""
    boxes = find_boxes(text)
    return boxes[0].end if boxes else None


class BoxScanner:
    """Says what `first_box_end(text) is not None` would of a growing text, reading each piece of it once."""

    def __init__(self) -> None:
        self._unclosed: list[bool] | None = None  # For each open brace from the first box on: whether it counts.
        self._has_box = False

    def has_box_after(self, piece: str) -> bool:
        """Each piece must end with a closing brace, so that no mark lies across two of them."""
        start = 0
        if self._unclosed is None:
            if (opening := BOX_OPENING.search(piece)) is None:
                return False
            self._unclosed, start = [], opening.start()
        for token in _TOKEN.finditer(piece, start):
            if token["box"] or token[0] == "{":
                self._unclosed.append(bool(token["box"]) and not _EMPTY.match(piece, token.end()))
            elif token[0] == "}" and self._unclosed:
                self._has_box |= self._unclosed.pop()
        return self._has_box
