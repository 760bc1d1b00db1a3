"""The arms of a comparison: each recipe at each point of a grid of settings."""

import hashlib
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.overrides import split_overrides

_SET_BY_COMPARE = {"seed": "Write --seeds 1 2 3.", "output_dir": "Each run gets a folder of its own in --output_dir."}
_SWEEP = re.compile(r"(?:--)?([A-Za-z][\w-]*)=(.+)", re.DOTALL)
_QUOTED = re.compile(r"""\s*(['"])(.*?)\1\s*(?=,|\Z)""", re.DOTALL)
_LONGEST_FOLDER = 120


@dataclass(frozen=True)
class Arm:
    """One row of the table. `folder` is relative to the comparison's, and `overrides` follow the recipe."""

    name: str
    folder: Path
    recipe: Path
    overrides: list[str]


def plan_arms(recipes: list[Path], sweeps: list[str], overrides: list[str]) -> list[Arm]:
    """Every recipe with every combination of the sweeps' values. The first arm has the first of each."""
    fixed = split_overrides(overrides)
    if "seed" in fixed:
        raise UserError(f"--seed would give every run the same seed. {_SET_BY_COMPARE['seed']}")
    grid: dict[str, list[str]] = {}
    for key, values in map(_read_sweep, sweeps):
        if key in grid or key in fixed:
            raise UserError(f"--sweep {key}: {key} is given twice. List all of its values in one --sweep.")
        grid[key] = values
    arms = []
    for (recipe_name, path), point in product(_named(recipes).items(), product(*grid.values())):
        changes = [f"{key}={value}" for key, value in zip(grid, point, strict=True)]
        name = ",".join(changes if changes and len(recipes) == 1 else [recipe_name, *changes])
        words = [*overrides, *(f"--{change}" for change in changes)]
        arms.append(Arm(name, _folder(recipe_name, changes), path, words))
    return arms


def _read_sweep(text: str) -> tuple[str, list[str]]:
    if not (match := _SWEEP.fullmatch(text)):
        raise UserError(f"--sweep {text!r} is not KEY=A,B. Write, for instance: --sweep learning_rate=1e-6,1e-5")
    key = match[1].replace("-", "_")
    if key in _SET_BY_COMPARE:
        raise UserError(f"--sweep {key}: compare sets {key} itself. {_SET_BY_COMPARE[key]}")
    values = _split_values(key, match[2])
    if repeated := [value for value in values if values.count(value) > 1]:
        raise UserError(f"--sweep {key}: {repeated[0]!r} is listed twice. Keep one.")
    return key, values


def _split_values(key: str, text: str) -> list[str]:
    """Split at commas, but not inside a value that opens with a quote or a bracket."""
    values, start = [], 0
    while start <= len(text):
        if quoted := _QUOTED.match(text, start):
            value, end = quoted[2], quoted.end()
        else:
            end = _end_of_value(key, text, start)
            if not (value := text[start:end].strip()):
                raise UserError(f"--sweep {key}: a value is missing beside a comma. Write an empty text as ''.")
        values.append(value)
        start = end + 1
    return values


def _end_of_value(key: str, text: str, start: int) -> int:
    is_nested, depth = text[start:].lstrip().startswith(("[", "{")), 0
    for place, character in enumerate(text[start:], start):
        if character == "," and depth <= 0:
            return place
        if is_nested:
            depth += (character in "[{") - (character in "]}")
    if depth > 0:
        raise UserError(f"--sweep {key}: a bracket in {text[start:]!r} is never closed. If it is text, quote it.")
    return len(text)


def _folder(recipe_name: str, changes: list[str]) -> Path:
    """The same for an arm whatever else is compared with it, so that a larger sweep finds the runs of a smaller one."""
    exact = ",".join(sorted(changes))
    safe = re.sub(r"[^\w.=,+-]", "_", exact, flags=re.ASCII)[:_LONGEST_FOLDER]
    if safe != exact:
        safe += "-" + hashlib.sha256(exact.encode(errors="surrogateescape")).hexdigest()[:8]
    return Path(f"{recipe_name},{safe}" if changes else recipe_name)


def _named(paths: list[Path]) -> dict[str, Path]:
    """Recipes by the name of their file, with as many of its folders as tell it from the others."""
    parts = [path.resolve().with_suffix("").parts[1:] for path in paths]
    recipes = {}
    for path, own in zip(paths, parts, strict=True):
        if parts.count(own) > 1:
            raise UserError(f"{path} is named twice. To vary an option, write --sweep KEY=A,B.")
        depth = 1
        while any(other != own and other[-depth:] == own[-depth:] for other in parts):
            depth += 1
        recipes["/".join(own[-depth:])] = path
    return recipes
