"""Checkpoint folders on disk: which are whole, and how one appears and goes in a single step."""

import json
import logging
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from maxent_grpo.errors import UserError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "maxent_state.json"
REFERENCE_FILE = "maxent_reference.safetensors"
ROLLOUT_STEM = "maxent_rollout"
STAGING = ".saving"
# A resume can do without these, and they are not pushed to the Hub.
_OPTIONAL = ("training_args.bin", "README.md", ROLLOUT_STEM)


def read_state(folder: Path) -> dict[str, Any] | None:
    """This package's state, or None in a plain TRL checkpoint."""
    if not (folder / STATE_FILE).exists():
        return None
    state = json.loads((folder / STATE_FILE).read_text("utf-8"))
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format version {state['format_version']}, but this maxent-grpo reads versions "
            f"up to {FORMAT_VERSION}. It was written by a newer release: upgrade the package to resume it."
        )
    return state


def write_state(folder: Path, state: dict[str, Any]) -> None:
    """Written last, with the size of every other file, by which a damaged copy is known."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(_OPTIONAL)]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    content = {"format_version": FORMAT_VERSION, **state, "files": sizes}
    (folder / STATE_FILE).write_text(json.dumps(content, indent=1), "utf-8")


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is whole."""
    try:
        state = read_state(folder)
        json.loads((folder / "trainer_state.json").read_text("utf-8"))  # transformers writes it last.
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, FileNotFoundError):
        return "its state file is missing or cut short"
    if state is None:
        return _plain_damage(folder)
    for name, size in state["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or cut short"
    return None


def _plain_damage(folder: Path) -> str | None:
    for path in folder.rglob("*"):
        if path.suffix in (".pt", ".pth") and not zipfile.is_zipfile(path):
            return f"{path.name} is cut short"
        if path.suffix == ".safetensors":
            try:
                safe_open(path, "numpy")
            except SafetensorError:
                return f"{path.name} is cut short"
    return None if any(folder.rglob("*model*")) else "it holds no weights"


def checkpoints(run: Path) -> list[Path]:
    """The checkpoint folders of a run, by step."""
    found = [path for path in run.glob("checkpoint-*") if path.is_dir() and re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def latest_checkpoint(run: Path, *, warn: bool = True) -> Path | None:
    """The last whole checkpoint of a run."""
    for folder in reversed(checkpoints(run)):
        if (fault := damage(folder)) is None:
            return folder
        if warn:
            logger.warning("Passing over the incomplete checkpoint %s: %s.", folder, fault)
    return None


def publish(staged: Path, final: Path) -> None:
    """Flush the staged folder to the disk, then give it its name."""
    for path in staged.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if final.exists():
        final.rename(staged.with_name("replaced"))
    staged.rename(final)
    shutil.rmtree(staged.parent)


def rotate(run: Path, limit: int | None, protected: set[Path]) -> None:
    """Delete torn checkpoints and then the oldest, down to `limit`. Each loses its name before its files."""
    if not limit or limit < 0:
        return
    found = sorted(checkpoints(run), key=lambda path: (damage(path) is None, path.stat().st_mtime_ns))
    spare = [path for path in found if path.resolve() not in {kept.resolve() for kept in protected}]
    for path in spare[: max(0, len(found) - limit)]:
        shutil.rmtree(path.rename(run / STAGING))
