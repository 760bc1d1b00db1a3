"""Where a `train` command starts: from scratch, from a checkpoint, or nowhere because the run is over."""

import logging
from pathlib import Path
from typing import NamedTuple

from maxent_grpo.checks.settings import Settings
from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import UserError
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.runs import folder as run_folder
from maxent_grpo.runs.checkpoints import checkpoints, damage, latest_checkpoint
from maxent_grpo.runs.reading import Run, load_run

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """`checkpoint` is the folder to resume from, or None."""

    checkpoint: str | None = None
    is_over: bool = False


def choose_start(recipe: Recipe, settings: Settings, overwrite: bool) -> Start:
    config, folder = settings.config, settings.folder
    resume = config.resume_from_checkpoint
    run_folder.check_writable(folder)
    if overwrite and resume and recipe.is_overridden("resume_from_checkpoint"):
        raise UserError("--overwrite starts afresh and resume_from_checkpoint continues. Keep one.")
    if resume and not overwrite:
        start = _resume_newest(config, folder) if resume is True else _resume_named(Path(resume), folder)
        if start != Start():
            return start
    models = [settings.model.model_name_or_path, config.reference_model_name_or_path]
    run_folder.check_inputs_survive(folder, recipe.path, models)
    if not overwrite:
        run_folder.check_free(folder, _remedy(folder))
        if resume:
            logger.info("There is no checkpoint in %s yet, so the run starts from scratch.", folder)
    return Start()


def _remedy(folder: Path) -> str:
    can_resume = checkpoints(folder) and not run_folder.is_finished(folder)
    resume = " continue it with --resume_from_checkpoint true," if can_resume else ""
    return f"Choose another --output_dir,{resume} or replace it with --overwrite."


def _resume_named(checkpoint: Path, folder: Path) -> Start:
    if fault := damage(checkpoint) if checkpoint.is_dir() else "there is no such folder":
        other = latest_checkpoint(checkpoint, warn=False) or latest_checkpoint(folder, warn=False)
        remedy = f"The newest whole checkpoint is {other}." if other else "Name a checkpoint-N folder."
        raise UserError(f"resume_from_checkpoint: cannot resume from {checkpoint}: {fault}. {remedy}")
    if checkpoint.resolve().parent != folder.resolve():
        run_folder.check_free(folder, "Choose another --output_dir for the resumed run.")
    return Start(str(checkpoint))


def _resume_newest(config: GRPOConfig, folder: Path) -> Start:
    newest = latest_checkpoint(folder)
    if run_folder.is_finished(folder):
        run = load_run(folder)
        if not _asks_for_more(config, run) and not (newest and _was_cut_back(run, newest)):
            return Start(is_over=True)
        if newest is None:
            raise UserError(
                f"resume_from_checkpoint: the run in {folder} has finished and kept no checkpoint to go on from. "
                "To train its model further, give it as --model_name_or_path, with another --output_dir."
            )
    if newest is None and checkpoints(folder):
        raise UserError(f"resume_from_checkpoint: no checkpoint in {folder} is whole. Start afresh with --overwrite.")
    return Start(str(newest) if newest else None)


def _asks_for_more(config: GRPOConfig, run: Run) -> bool:
    if config.max_steps > 0:
        return config.max_steps > run.state["step"]
    return run.options.get("max_steps", -1) > 0 or config.num_train_epochs > run.options.get("num_train_epochs", 0)


def _was_cut_back(run: Run, newest: Path) -> bool:
    """Whether the end of a finished run has since been deleted or damaged: its model, or its last checkpoint."""
    saved_last_step = run.options.get("save_strategy") in ("steps", "epoch")
    return not run_folder.holds_weights(run.path) or (
        saved_last_step and newest.name != f"checkpoint-{run.state['step']}"
    )
