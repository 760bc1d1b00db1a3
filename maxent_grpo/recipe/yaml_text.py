"""Read YAML within fixed limits, and leave scalars as text until the option's type is known.

YAML 1.1 guesses types and guesses badly: `1e-6` is text, `no` is false, `010` is 8. Building from the parser's
events avoids the guess, keeps line numbers, and lets a limit stop the reading before the input is expanded.
"""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import yaml

from maxent_grpo.errors import UserError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000

_STANDARD_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_STANDARD_TAG + name for name in ("int", "float", "bool", "null", "seq", "map")}
# Web pages and word processors put these where YAML needs a plain space.
_ODD_SPACES = "\u00a0\u2002\u2003\u2009\u200b\u202f\u3000"
_ODD_SPACE_IN_SYNTAX = re.compile(rf" *(?:-|[\w-]+:?)?[{_ODD_SPACES}]")
_ODD_SPACE_ADVICE = "this holds a non-breaking or other special space, as pasted text often does. Type a plain space."


class Plain(str):
    """A scalar written without quotes, which may yet turn out to be a number, a boolean or null."""


Raw: TypeAlias = "str | list[Raw] | dict[str, Raw]"


class Line(NamedTuple):
    """The value of a top-level key, and the line of that key."""

    value: Raw
    number: int


@dataclass
class _Node:
    value: Raw
    depth: int = 0
    values: int = 1
    characters: int = 0
    lines: dict[str, int] | None = None


def read_mapping(path: Path) -> dict[str, Line]:
    """The keys of a YAML file. Errors name the line and never quote it, since it may hold a token."""
    root = _parse(_read_text(path), str(path))
    if not isinstance(root.value, dict) or root.lines is None:
        raise UserError(f"{path}: a recipe must consist of `key: value` lines, with a space after each colon.")
    return {key: Line(value, root.lines[key]) for key, value in root.value.items()}


def parse_value(text: str, source: str) -> Raw:
    """One YAML value, such as a list typed on the command line."""
    return _parse(text, source).value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: is larger than the limit of {MAX_BYTES:,} bytes. Is it really a recipe?")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def _parse(text: str, source: str) -> _Node:
    try:
        return _Builder(text, source).document()
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{source}, {_explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: YAML does not allow this control character. Remove it.") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    problem, context = error.problem or "", error.context or ""
    found = error.problem_mark.line + 1 if error.problem_mark else 1
    began = error.context_mark.line + 1 if error.context_mark else found
    if opened := _quote_closed_on(found, text):
        return f"line {opened}: the quote that opens here runs on to line {found}. Close it where the text ends."
    for number, line in enumerate(text.split("\n")[max(found - 2, 0) : found], start=max(found - 1, 1)):
        if _ODD_SPACE_IN_SYNTAX.match(line):
            return f"line {number}: {_ODD_SPACE_ADVICE}"
    if "'`'" in problem:
        return f"line {found}: YAML does not allow a backtick here. Remove Markdown's ``` lines, or quote the text."
    if "'\\t'" in problem:
        return f"line {found}: YAML does not allow a tab here. Indent with spaces."
    if "escape" in problem:
        return f"line {found}: a backslash in double quotes starts an escape. Use single quotes, or write \\\\."
    if "quoted scalar" in context:
        return f"line {began}: the quote that opens here is never closed."
    if "flow" in context:
        return f"line {began}: the bracket that opens here is not closed properly ({problem}, line {found})."
    if "simple key" in context:
        return f"line {began}: expected `key: value`, with a space after the colon."
    return f"line {found}: {problem}. Check the indentation, and put text that holds `: ` or brackets in quotes."


def _quote_closed_on(line: int, text: str) -> int | None:
    """The earlier line whose quote ends on `line`: an unclosed quote runs on to the next value that has one."""
    scanner = yaml.SafeLoader(text)
    with suppress(yaml.YAMLError, ValueError, OverflowError):
        while (token := scanner.get_token()) and token.start_mark.line + 1 < line:
            if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"') and token.end_mark.line + 1 == line:
                return token.start_mark.line + 1
    return None


class _Builder:
    """Builds values from the parser's events, counting an alias as the whole value that it stands for."""

    def __init__(self, text: str, source: str) -> None:
        self.parser = yaml.SafeLoader(text)
        self.source = source
        self.anchors: dict[str, _Node] = {}
        self.values = 0
        self.characters = 0
        self.line = 1

    def document(self) -> _Node:
        roots = []
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (root := self.node(event, 0)).value != "":
                roots.append(root)
            if len(roots) > 1:
                raise self.error("a second YAML document follows the first. Remove the `---` between them.")
        return roots[0] if roots else _Node({}, lines={})

    def next_event(self) -> yaml.Event:
        try:
            event = self.parser.get_event()
        except (ValueError, OverflowError):  # PyYAML hands the number of a \U escape to chr() unchecked
            raise self.error("an escape stands for no character. Use single quotes.") from None
        self.line = event.start_mark.line + 1
        return event

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.source}, line {self.line}: {cause}")

    def node(self, event: yaml.Event, depth: int) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error("this alias refers to itself, or to no earlier anchor. Quote text that starts with *.")
            node = self.anchors[event.anchor]
            self.count(node.values, node.characters, depth + node.depth)
            return node
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag not in (None, _STANDARD_TAG + "str", *_PLAIN_TAGS):
            raise self.error("YAML tags are not supported. Put text that starts with ! in quotes.")
        values, characters = self.values, self.characters
        self.count(1, 0, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = self.scalar(event)
        else:
            node = self.mapping(depth) if isinstance(event, yaml.MappingStartEvent) else self.sequence(depth)
        node.values, node.characters = self.values - values, self.characters - characters
        if event.anchor is not None:
            self.anchors[event.anchor] = node
        return node

    def count(self, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise self.error(f"values are nested deeper than the limit of {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise self.error(
                f"the recipe is over the limit of {MAX_VALUES:,} values or {MAX_BYTES:,} characters, "
                "with its aliases written out."
            )

    def scalar(self, event: yaml.ScalarEvent) -> _Node:
        self.count(0, len(event.value), 0)
        try:  # JSON writes a character beyond U+FFFF as two escapes, which PyYAML does not join
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self.error("an escape stands for no character. Use single quotes.") from None
        is_plain = event.tag in _PLAIN_TAGS or (event.tag is None and event.style is None)
        return _Node(Plain(text) if is_plain else text)

    def sequence(self, depth: int) -> _Node:
        items = []
        while not isinstance(event := self.next_event(), yaml.SequenceEndEvent):
            items.append(self.node(event, depth + 1))
        return _Node([item.value for item in items], depth=1 + max((item.depth for item in items), default=0))

    def mapping(self, depth: int) -> _Node:
        items: dict[str, Raw] = {}
        lines: dict[str, int] = {}
        deepest = 0
        while not isinstance(event := self.next_event(), yaml.MappingEndEvent):
            line, key = self.line, self.node(event, depth + 1).value
            if not isinstance(key, str):
                raise self.error("a key must be a word. Put text that starts with a bracket in quotes.")
            if isinstance(key, Plain) and _ODD_SPACE_IN_SYNTAX.match(key):
                raise self.error(_ODD_SPACE_ADVICE)
            child = self.node(self.next_event(), depth + 1)
            if items.setdefault(str(key), child.value) != child.value:
                raise UserError(
                    f"{self.source}: {key} is set twice with different values, "
                    f"on line {lines[key]} and on line {line}. Remove one of them."
                )
            lines.setdefault(str(key), line)
            deepest = max(deepest, child.depth)
        self.merge(items, lines)
        return _Node(items, depth=deepest + 1, lines=lines)

    def merge(self, items: dict[str, Raw], lines: dict[str, int]) -> None:
        """Apply YAML's `<<` key: a mapping's own keys win over merged ones, and earlier merges over later."""
        merged = items.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self.error("`<<` merges only mappings.")
            for key, value in other.items():
                items.setdefault(key, value)
                lines.setdefault(key, lines["<<"])
