"""The options of one source, a file or the command line, under today's names and with their types."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxent_grpo.errors import UserError
from maxent_grpo.recipe import legacy, schema
from maxent_grpo.recipe.coerce import is_null, kinds_of
from maxent_grpo.recipe.overrides import is_removal, override_value
from maxent_grpo.recipe.paths import anchor_paths
from maxent_grpo.recipe.yaml_text import Line, Plain, Raw

# What YAML makes of \boxed, \frac, \alpha, \vec and \epsilon between double quotes.
_ESCAPED_LATEX = "\b\f\a\v\x1b"


@dataclass(frozen=True)
class Origin:
    """Where a value was written, and under which name."""

    name: str
    file: Path | None = None
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else "the command line"


@dataclass
class Layer:
    """`mistakes` holds a message for each option that could not be read, and `removed` those set back to default."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mistakes: dict[str, list[str]] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    @contextmanager
    def noting_mistakes(self, name: str, place: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.mistakes.setdefault(option_of(name), []).append(f"{place}{error}")

    def remove(self, name: str) -> None:
        if not _type_of(name):
            self.warnings.append(f"--{name} null has no effect: the recipe has no such key.")
        self.removed.append(option_of(name))

    def add(self, origin: Origin, raw: Raw, folder: Path) -> None:
        name = origin.name.replace("-", "_")
        key = option_of(name)
        if key in legacy.FIXED:
            legacy.check_fixed(key, raw)
            self.removed.append(key)  # with any other value that it had in a recipe that this one extends
            return
        if key not in schema.TYPES:
            if not legacy.is_ignored(name, raw):
                raise schema.unknown_key(origin.name)
            self.ignored.append(name)
            return
        if key != name and is_null(raw) and origin.file:
            return
        value = legacy.convert(name, schema.read_value(key, legacy.unwrap(name, raw), name))
        value = anchor_paths(key, value, folder)
        if key in self.values and self.values[key] != value:
            first = self.origins[key]
            raise UserError(f"{origin.name} and {first.name} ({first}) are one option with two values. Keep one.")
        if isinstance(value, str) and any(character in value for character in _ESCAPED_LATEX):
            self.warnings.append(
                f"{name} ({origin}) holds a control character: in double quotes YAML reads the \\b of \\boxed as a "
                "backspace. Use single quotes."
            )
        self.values[key], self.origins[key] = value, origin


def file_layer(path: Path, lines: dict[str, Line]) -> Layer:
    layer = Layer()
    if "clip_range" in lines and not is_null(lines["clip_range"].value) and "ppo_clip_range" in lines:
        lines = dict(lines)
        if lines.pop("ppo_clip_range").value != lines["clip_range"].value:
            layer.warnings.append(
                f"{path}: ppo_clip_range is left aside for clip_range, which is what the original trainer reads."
            )
    for name, line in lines.items():
        origin = Origin(name, path, line.number)
        with layer.noting_mistakes(name, f"{origin}: "):
            layer.add(origin, line.value, path.parent)
    return layer


def command_layer(path: Path, overrides: dict[str, list[str]]) -> Layer:
    layer = Layer()
    for name, words in overrides.items():
        with layer.noting_mistakes(name, f"{path}, on the command line: "):
            positive = name.removeprefix("no_")
            if positive != name and not words and bool in kinds_of(_type_of(positive) or str):
                layer.add(Origin(positive), Plain("false"), path.parent)
            elif is_removal(words) and not _has_a_null(name):
                layer.remove(name)
            else:
                layer.add(Origin(name), override_value(name, words, _type_of(name) or bool | list), path.parent)
    return layer


def _has_a_null(name: str) -> bool:
    """Whether null is a value of the option, as it is of `epsilon_high`, so that it need not mean the default."""
    with suppress(UserError):
        if _type_of(name):
            schema.read_value(option_of(name), Plain("null"), name)
            return True
    return False


def option_of(name: str) -> str:
    """Today's name of the option that a key stands for."""
    return legacy.RENAMED.get(name.replace("-", "_"), name.replace("-", "_"))


def _type_of(name: str) -> Any:
    return schema.TYPES.get(option_of(name))
