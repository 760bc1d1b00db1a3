"""Read a recipe: its file, the files that it extends, and the overrides of the command line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maxent_grpo.errors import UserError
from maxent_grpo.recipe import legacy, translation
from maxent_grpo.recipe.coerce import is_null
from maxent_grpo.recipe.overrides import is_removal, split_overrides
from maxent_grpo.recipe.paths import find_recipe
from maxent_grpo.recipe.yaml_text import Line, Raw, read_mapping

if TYPE_CHECKING:
    from maxent_grpo.recipe.layer import Layer, Origin

MAX_EXTENDS = 32

# TRL derives either from the other and refuses both, so setting one replaces an inherited other.
_RIVALS = {"generation_batch_size": "steps_per_generation", "steps_per_generation": "generation_batch_size"}


@dataclass
class Recipe:
    """The options that the user set, with their types. Defaults and validation come with `settings.resolve`."""

    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, "Origin"] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mistakes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.stem

    def is_overridden(self, key: str) -> bool:
        """Whether the option was given on the command line."""
        return key in self.origins and self.origins[key].file is None

    def values_of(self, group: Any) -> dict[str, Any]:
        """The values that belong to a dataclass."""
        return {option.name: self.values[option.name] for option in fields(group) if option.name in self.values}

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Add this recipe's name to a user's error, and the places where the options that it names were set."""
        try:
            yield
        except BadOptions:
            raise
        except UserError as error:
            raise UserError(self.located(str(error))) from error

    def located(self, message: str) -> str:
        """A message with this recipe's name, and the places where the options that it names were set."""
        named = [key for key in words_of(message) if key in self.origins]
        places = [f"\n  {self.origins[key].name}: see {self.origins[key]}" for key in named[:3]]
        return f"{self.path}: {message}{''.join(places)}"


class BadOptions(UserError):
    """Mistakes in a recipe's options. `recipe` holds what could be read, in which `checks.mistakes` looks for more."""

    def __init__(self, message: str, recipe: Recipe) -> None:
        super().__init__(message)
        self.recipe = recipe


def words_of(message: str) -> list[str]:
    """The distinct words of a message, among which are the options that it is about."""
    return list(dict.fromkeys(re.findall(r"\w+", message)))


def load_recipe(name_or_path: str, overrides: list[str]) -> Recipe:
    """Read a YAML file or a bundled recipe, and apply `--key value` words to it."""
    options = split_overrides(overrides)
    path = find_recipe(name_or_path)
    files = _read_chain(path, options.pop("extends", None))

    # Only now, so that a missing file or broken YAML is reported without the wait for torch.
    from maxent_grpo.recipe.layer import command_layer, file_layer
    from maxent_grpo.recipe.schema import TYPES

    # An unknown or older key that is taken away goes as if its line were not there, and any other name for it stays.
    for name in [name for name, words in options.items() if is_removal(words) and name not in TYPES]:
        found = [(lines, key) for _, lines in files for key in lines if key.replace("-", "_") == name]
        for lines, key in found:
            del lines[key]
        if found:
            del options[name]
    recipe = _merge(path, [*(file_layer(*file) for file in reversed(files)), command_layer(path, options)])
    if recipe.mistakes:
        raise BadOptions("\n".join(line for lines in recipe.mistakes.values() for line in lines), recipe)
    return recipe


def _read_chain(path: Path, other_parent: list[str] | None) -> list[tuple[Path, dict[str, Line]]]:
    """The recipe and its ancestors, nearest first. `other_parent` replaces the recipe's own `extends`."""
    files: list[tuple[Path, dict[str, Line]]] = []
    while True:
        lines = read_mapping(path)
        _refuse_hydra(path, lines)
        parent: Raw | None = lines.pop("extends").value if "extends" in lines else None
        if other_parent and not files:
            parent = " ".join(other_parent)
        files.append((path, lines))
        if parent is None or is_null(parent):
            return files
        if not isinstance(parent, str):
            raise UserError(f"{path}: extends must name one recipe.")
        path = find_recipe(parent, child=path)
        if any(path.samefile(earlier) for earlier, _ in files):
            loop = " -> ".join(str(file) for file in [*(file for file, _ in files), path])
            raise UserError(f"{files[0][0]}: extends leads back to itself, in a loop: {loop}. Remove one `extends`.")
        if len(files) == MAX_EXTENDS:
            raise UserError(f"{files[0][0]}: extends leads through more than the limit of {MAX_EXTENDS} recipes.")


def _refuse_hydra(path: Path, lines: dict[str, Line]) -> None:
    if marks := [key for key in ("command", "defaults") if key in lines]:
        named = re.search(r"[^\s'\"]+\.ya?ml\b", repr([line.value for line in lines.values()]))
        raise UserError(
            f"{path}: this is a Hydra file (it has `{marks[0]}`), not a recipe. Use the flat recipe that it names"
            f"{f', {named[0]},' if named else ','} and give its overrides as --key value."
        )


def _merge(path: Path, layers: list["Layer"]) -> Recipe:
    recipe = Recipe(path)
    for layer in layers:
        rivals = [rival for key, rival in _RIVALS.items() if layer.values.get(key) is not None]
        for key in [*layer.removed, *rivals, *layer.values]:
            recipe.values.pop(key, None)
            recipe.origins.pop(key, None)
            recipe.mistakes.pop(key, None)
        for key, messages in layer.mistakes.items():
            recipe.mistakes.setdefault(key, []).extend(messages)
        recipe.values |= layer.values
        recipe.origins |= layer.origins
        recipe.warnings += layer.warnings
    older = [f"{origin.name} -> {key}" for key, origin in recipe.origins.items() if origin.name in legacy.RENAMED]
    older += [f"{key} -> {meaning}" for key, meaning in legacy.KEPT.items() if recipe.values.get(key) is not None]
    translated = translation.translate(recipe.values, {origin.name for origin in recipe.origins.values()})
    older += translated.meanings
    recipe.warnings += translated.warnings
    recipe.values = translated.values
    recipe.origins = {key: origin for key, origin in recipe.origins.items() if key in recipe.values}
    if older:
        recipe.notes.append(f"Older keys, honoured under today's names: {', '.join(older)}.")
    if ignored := dict.fromkeys(key for layer in layers for key in layer.ignored):
        recipe.warnings.append(f"Ignored, because they no longer do anything: {', '.join(ignored)}.")
    return recipe
