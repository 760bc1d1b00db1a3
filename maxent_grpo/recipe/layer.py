"""The options of one source, a file or the command line, under today's names and with their types."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxent_grpo.errors import UserError, as_user_error
from maxent_grpo.recipe import legacy, schema
from maxent_grpo.recipe.coerce import is_null, kinds_of
from maxent_grpo.recipe.overrides import override_value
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
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, origin: Origin, raw: Raw, folder: Path) -> None:
        name = origin.name.replace("-", "_")
        key = legacy.RENAMED.get(name, name)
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
    for name, line in lines.items():
        origin = Origin(name, path, line.number)
        with as_user_error(f"{origin}: ", UserError):
            layer.add(origin, line.value, path.parent)
    return layer


def command_layer(path: Path, overrides: dict[str, list[str]]) -> Layer:
    layer = Layer()
    with as_user_error(f"{path}, on the command line: ", UserError):
        for name, words in overrides.items():
            positive = name.removeprefix("no_")
            if positive != name and not words and bool in kinds_of(_type_of(positive) or str):
                layer.add(Origin(positive), Plain("false"), path.parent)
            else:
                layer.add(Origin(name), override_value(name, words, _type_of(name) or bool | list), path.parent)
    return layer


def _type_of(name: str) -> Any:
    return schema.TYPES.get(legacy.RENAMED.get(name, name))
