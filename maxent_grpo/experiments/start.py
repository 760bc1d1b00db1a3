"""Where a `train` command starts: from scratch, from a checkpoint, from its saved model, or nowhere."""

import logging
from pathlib import Path
from typing import NamedTuple

from maxent_grpo.checks.settings import Settings
from maxent_grpo.config import GRPOConfig
from maxent_grpo.errors import UserError
from maxent_grpo.recipe.paths import exists
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.runs import folder as run_folder
from maxent_grpo.runs import record
from maxent_grpo.runs.checkpoints import checkpoints, damage, latest_checkpoint, step_of
from maxent_grpo.runs.history import saved_step
from maxent_grpo.runs.model_files import TRAINABLE_FILE
from maxent_grpo.runs.reading import Run, load_run, read_json
from maxent_grpo.runs.writing import LOG_FILES

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """With no field set, the run starts from scratch.

    Attributes:
        checkpoint: the folder to resume from.
        trained_to: the last step of a run that saved its model, and was ended before its last evaluation was done.
        is_over: whether the run has finished.
    """

    checkpoint: str | None = None
    trained_to: int | None = None
    is_over: bool = False


def choose_start(recipe: Recipe, settings: Settings, overwrite: bool) -> Start:
    config, folder = settings.config, settings.folder
    resume = config.resume_from_checkpoint
    if overwrite and resume and recipe.is_overridden("resume_from_checkpoint"):
        raise UserError("--overwrite starts afresh and resume_from_checkpoint continues. Keep one.")
    if resume and not overwrite:
        start = _resume_newest(config, folder) if resume is True else _resume_named(Path(resume), folder)
        if start.checkpoint:  # a README.md that is not the run's card is then left alone
            record.check_not_taken(folder, _written_at_the_top(settings))
        if start != Start():
            return start
    run_folder.check_inputs_survive(folder, [settings.model.model_name_or_path, config.reference_model_name_or_path])
    record.check_not_taken(folder, ["README.md", *_written_at_the_top(settings)])
    run_folder.check_checkpoints_are_own(folder)
    if not overwrite and not (resume and _was_killed_while_saving(folder)):
        run_folder.check_free(folder, _remedy(folder))
    if resume and not overwrite:
        logger.info("There is no checkpoint in %s yet, so the run starts from scratch.", folder)
    return Start()


def _written_at_the_top(settings: Settings) -> list[str]:
    """The names that are known before anything loads. The tokenizer's are checked once it has."""
    if settings.config.policy_type == "embeddings":
        model = [TRAINABLE_FILE]
    elif settings.model.use_peft or exists(Path(settings.model_name) / "adapter_config.json"):
        model = ["adapter_config.json", "adapter_model.safetensors", "ref/adapter_model.safetensors"]
    else:
        model = ["config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"]
    return [*LOG_FILES, "report.html", "training_args.bin", "tokenizer_config.json", *model]


def _remedy(folder: Path) -> str:
    can_resume = (checkpoints(folder) or saved_step(folder)) and not run_folder.is_finished(folder)
    resume = " continue it with --resume_from_checkpoint true," if can_resume else ""
    return f"Choose another --output_dir,{resume} or replace it with --overwrite."


def _resume_named(checkpoint: Path, folder: Path) -> Start:
    if fault := damage(checkpoint) if checkpoint.is_dir() else "there is no such folder":
        other = latest_checkpoint(checkpoint, warn=False) or latest_checkpoint(folder, warn=False)
        remedy = f"The newest whole checkpoint is {other}." if other else "Name a checkpoint-N folder."
        raise UserError(f"resume_from_checkpoint: cannot resume from {checkpoint}: {fault}. {remedy}")
    if folder.resolve() not in (checkpoint.resolve().parent, checkpoint.absolute().parent.resolve()):
        run_folder.check_free(folder, "Choose another --output_dir for the resumed run.")
    return Start(str(checkpoint))


def _resume_newest(config: GRPOConfig, folder: Path) -> Start:
    newest, run = latest_checkpoint(folder), load_run(folder)
    last = _trained_to(run)
    if run_folder.is_finished(folder):
        if not _asks_for_more(config, run, run.state["step"]) and not (newest and _was_cut_back(run, newest)):
            return Start(is_over=True)
    elif last and not _asks_for_more(config, run, last) and (newest is None or step_of(newest) != last):
        return Start(trained_to=last)
    if newest is None and (last or run_folder.is_finished(folder)):
        raise UserError(
            f"resume_from_checkpoint: the run in {folder} has finished and kept no checkpoint to go on from. "
            "To train its model further, give it as --model_name_or_path, with another --output_dir."
        )
    if newest is None and checkpoints(folder):
        raise UserError(f"resume_from_checkpoint: no checkpoint in {folder} is whole. Start afresh with --overwrite.")
    return Start(str(newest) if newest else None)


def _trained_to(run: Run) -> int | None:
    """The run's last step, if it took all its steps and then saved its model."""
    last = run.state.get("max_steps")
    if "saved_step" in run.state:
        return last if last and last == run.state.get("step") == saved_step(run.path) else None
    # An older run does not say so, but transformers logs the runtime at the end, and saves its arguments last.
    has_ended = "train_runtime" in run.metrics.get(last or -1, {}) and not checkpoints(run.path)
    return last if has_ended and "training_args.bin" in record.own_files(run.path) else None


def _asks_for_more(config: GRPOConfig, run: Run, steps_taken: int) -> bool:
    if config.max_steps > 0:
        return config.max_steps > steps_taken
    return run.options.get("max_steps", -1) > 0 or config.num_train_epochs > run.options.get("num_train_epochs", 0)


def _was_cut_back(run: Run, newest: Path) -> bool:
    """Whether the end of a finished run has since been deleted or damaged: its model, or its last checkpoint."""
    keeps_only_the_best = run.options.get("load_best_model_at_end") and run.options.get("save_total_limit") == 1
    saved_last_step = run.options.get("save_strategy") in ("steps", "epoch") and not keeps_only_the_best
    return not run_folder.holds_weights(run.path) or (saved_last_step and step_of(newest) != run.state["step"])


def _was_killed_while_saving(folder: Path) -> bool:
    """`saved_step` is null from the start of a save to its end."""
    return read_json(folder / "run.json").get("saved_step", 0) is None and not checkpoints(folder)
