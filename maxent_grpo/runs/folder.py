"""What is already in `output_dir`, and whether a new run may go there."""

import os
import shutil
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.runs.checkpoints import checkpoints
from maxent_grpo.runs.model_files import TRAINABLE_FILE, matching, model_files
from maxent_grpo.runs.reading import read_json

_WEIGHTS = ("model*.safetensors*", "adapter_model.*", "pytorch_model*.bin*", TRAINABLE_FILE)
_LOGS = (
    "metrics.jsonl",
    "run.json",
    "report.html",
    "evaluations/*_step_*.json",
    "rich_completions/*_step_*.json",
    "completions/completions_*.parquet",
)
_BESIDE_WEIGHTS = ("README.md", "training_args.bin", "config.json", "adapter_config.json", "ref/adapter_*")


def holds_weights(folder: Path) -> bool:
    return bool(matching(folder, _WEIGHTS))


def is_finished(folder: Path) -> bool:
    """Whether training ran to its end there. An evaluation alone takes no step."""
    state = read_json(folder / "run.json")
    return state.get("status") == "finished" and bool(state.get("step"))


def holds_training(folder: Path) -> bool:
    """Whether there is anything of a training run, even of one that is under way or failed."""
    return bool(read_json(folder / "run.json").get("step") or checkpoints(folder) or holds_weights(folder))


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"output_dir: {nearest} is not a folder that can be written to. Choose another.")


def check_free(folder: Path, remedy: str) -> None:
    """Refuse a folder in which something would be lost. The logs of a run that saved nothing are no loss."""
    found = {
        "a finished run": is_finished(folder),
        "the checkpoints of a run": checkpoints(folder),
        "a saved model": holds_weights(folder),
    }
    if what := next(filter(found.get, found), None):
        raise UserError(f"output_dir: {folder} already holds {what}. {remedy}")


def check_inputs_survive(folder: Path, recipe: Path, models: list[str | None]) -> None:
    """Refuse a run that would write over what it starts from."""
    ours = {folder.resolve(), *(path.resolve() for path in checkpoints(folder))}
    for name in models:
        if name and Path(name).resolve() in ours:
            raise UserError(f"output_dir: the run would replace {name}, the model that it starts from. Choose another.")
    if recipe.resolve() == folder.resolve() / "recipe.yaml" and not (folder / "run.json").exists():
        raise UserError(
            f"output_dir: the run writes its own recipe.yaml, which would replace {recipe}. Choose another."
        )


def clear_logs(folder: Path) -> None:
    for name in matching(folder, _LOGS):
        (folder / name).unlink()


def clear_run(folder: Path) -> None:
    """Remove the files that a run writes, and no others."""
    if holds_weights(folder):
        for name in {*model_files(folder), *matching(folder, _WEIGHTS + _BESIDE_WEIGHTS)}:
            (folder / name).unlink()
    for checkpoint in checkpoints(folder):
        checkpoint.unlink() if checkpoint.is_symlink() else shutil.rmtree(checkpoint)
    clear_logs(folder)
