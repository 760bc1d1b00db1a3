"""Find recipes, and the files that a recipe names."""

import glob
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from maxent_grpo.errors import UserError, not_a_choice

_PACKAGE = Path(__file__).resolve().parents[1]

# Options that may name an existing file or folder, and those that name code as `file.py:name` or `module:name`.
_PATH_KEYS = {
    "accelerator_config",
    "chat_template",
    "deepspeed",
    "fsdp_config",
    "model_name_or_path",
    "reference_model_name_or_path",
    "resume_from_checkpoint",
}
_CODE_KEYS = {
    *("advantage_estimator", "environment", "eval_reward_funcs", "model_factory", "reward_funcs"),
    *("environment_factory", "mode_clusters", "mode_key", "rollout_func", "tools"),
}


def bundled_recipes() -> dict[str, Path]:
    """The recipes that ship with the package: inside it when installed from a wheel, beside it in a checkout."""
    installed = _PACKAGE / "bundled_recipes"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_recipe(name: str, child: Path | None = None) -> Path:
    """The file that `name` means. The `extends` of a `child` recipe looks beside that recipe first."""
    folders = [child.parent, Path()] if child else [Path()]
    files = [folder / expand_home(name) for folder in folders]
    bundled = bundled_recipes()
    candidates = [*files, *([bundled[name]] if name in bundled else []), *(Path(f"{file}.yaml") for file in files)]
    for candidate in candidates:
        if exists(candidate) and not candidate.is_dir():
            return candidate
    key = f"{child}: extends" if child else "recipe"
    if exists(files[0] / "recipe.yaml"):
        raise UserError(f"{key}: {name} is a folder. Name the file in it: {files[0] / 'recipe.yaml'}.")
    raise UserError(f"{not_a_choice(key, name, bundled)} Or give the path of a YAML file that exists.")


def expand_home(text: str) -> str:
    return str(Path.home() / text[2:]) if text == "~" or text.startswith("~/") else text


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises for text too long to be a path)


def anchor_paths(key: str, value: Any, folder: Path) -> Any:
    """Make the paths in an option's value absolute, so that the saved recipe works from anywhere.

    A relative path is sought in the working directory, then in `folder`. What is in neither may be a Hub id.
    """
    if key == "output_dir" and value:
        return expand_home(value)
    if key == "environment_factory" and isinstance(value, dict):
        return {name: _anchor_code(reference, folder) for name, reference in value.items()}
    if key in ("dataset_name", "eval_dataset_name"):
        return _anchor_sets(value, folder, by_name=True)
    if key == "dataset_mixture" and isinstance(value, dict) and isinstance(value.get("datasets"), list):
        return value | {"datasets": _anchor_sets(value["datasets"], folder)}
    if key not in _PATH_KEYS | _CODE_KEYS or not value:
        return value
    if isinstance(value, str):
        return _anchor_code(value, folder) if key in _CODE_KEYS else _anchor(value, folder)
    if isinstance(value, list):
        return [anchor_paths(key, item, folder) for item in value]
    return value


def _anchor_sets(value: Any, folder: Path, by_name: bool = False) -> Any:
    """Data sets: one source, a list, a mapping `by_name`, or the keys of one set."""
    if isinstance(value, list):
        return [_anchor_sets(item, folder) for item in value]
    if isinstance(value, dict) and by_name:
        return {name: _anchor_sets(item, folder) for name, item in value.items()}
    if isinstance(value, dict):
        sources = {key: _anchor_sets(value[key], folder) for key in value.keys() & {"source", "id"}}
        rewards = value.get("reward_funcs")
        names = [name.strip() for name in rewards.split(",")] if isinstance(rewards, str) else rewards
        return value | sources | ({"reward_funcs": anchor_paths("reward_funcs", names, folder)} if names else {})
    if not isinstance(value, str) or not value:
        return value
    if exists(Path(anchored := _anchor(value, folder))):
        return anchored
    if by_name and "," in value:
        return ",".join(_anchor_sets([name.strip() for name in value.split(",")], folder))
    if ":" in value:
        return value if value.startswith(("task:", "reasoning_gym:")) else _anchor_code(value, folder)
    for base in (Path.cwd(), folder.absolute()):
        if glob.glob(anchored, root_dir=base, recursive=True):  # noqa: PTH207 (Path.glob refuses an absolute pattern)
            return str(Path(glob.escape(str(base)), anchored))
    return anchored


def _anchor(text: str, folder: Path) -> str:
    text = expand_home(text)
    for path in (Path(text), folder / text):
        if exists(path):
            return str(path.absolute())
    return text


def _anchor_code(reference: str, folder: Path) -> str:
    source, colon, name = reference.rpartition(":")
    if not colon:  # a built-in name, unless it has a slash: then it is a reward model
        return _anchor(reference, folder) if "/" in reference else reference
    if source.endswith(".py"):
        return f"{_anchor(source, folder)}:{name}"
    beside = folder / f"{source}.py"
    if source.isidentifier() and exists(beside) and not exists(Path(beside.name)) and find_spec(source) is None:
        return f"{beside.absolute()}:{name}"
    return reference
