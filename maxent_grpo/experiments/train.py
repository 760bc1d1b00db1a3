"""One run from a recipe: evaluate, train, evaluate, save, report, and push if asked."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TrainerCallback

from maxent_grpo.checks.preflight import Plan, prepare
from maxent_grpo.checks.settings import resolve
from maxent_grpo.errors import RunError
from maxent_grpo.experiments.build import build_trainer
from maxent_grpo.experiments.start import Start, choose_start
from maxent_grpo.ranks import Ranks
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.report.report import write_report
from maxent_grpo.runs import folder as run_folder
from maxent_grpo.trl_adapter.hub import check_hub_access

logger = logging.getLogger(__name__)


def train_recipe(
    recipe: Recipe, *, overwrite: bool, progress: TrainerCallback, on_finished: Callable[[Path, Path], None]
) -> int | None:
    """Train, and return the signal that stopped the run, if one did.

    `on_finished` is given the run's folder and its report, on the main rank and before the push, which may fail.
    """
    settings = resolve(recipe)
    config, folder = settings.config, settings.folder
    with Ranks().together():  # the main rank alone looks at `output_dir`, and no rank writes there before it has
        chosen = [choose_start(recipe, settings, overwrite)] if settings.is_main else []
    start: Start = Ranks().gather(chosen)[0]
    if start.is_over:
        logger.info("The run in %s has already finished, so there is nothing to train.", folder)
        if settings.is_main:
            on_finished(folder, write_report([folder]))
        return None
    with Ranks().together():
        plan = prepare("train", settings)
    if config.push_to_hub:
        check_hub_access(config)
    trainer = build_trainer(plan, progress)
    with Ranks().together():  # only now, so that a run that cannot start destroys nothing
        if config.should_save and start.checkpoint is None:
            run_folder.clear_run(folder)

    # Inside `train`, because DeepSpeed cannot train a model that it has first set up for inference.
    trainer.args.eval_on_start = bool(plan.eval_sets) and start.checkpoint is None
    trainer.finishes_run = False
    trainer.train(resume_from_checkpoint=start.checkpoint)
    if trainer.stop_signal is not None:
        return trainer.stop_signal
    _finish(trainer, plan)
    if settings.is_main:
        on_finished(folder, write_report([folder]))
    if config.push_to_hub:
        trainer.push_to_hub()
    trainer.end()
    return None


def _finish(trainer: Any, plan: Plan) -> None:
    settings = plan.settings
    # Saved first, so that a fault in the last evaluation cannot cost the model.
    try:
        trainer.save_model(_internal_call=True)  # without the push
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not save the model in {settings.config.output_dir}: {error}. If the disk is full, make room "
            "and run the same command with --resume_from_checkpoint true."
        ) from error
    last_lines = (line for line in trainer.state.log_history if line["step"] == trainer.state.global_step)
    evaluated = any(key.startswith("eval_") for line in last_lines for key in line)
    if plan.eval_sets and (settings.config.load_best_model_at_end or not evaluated):
        trainer.evaluate()
    trainer.create_model_card()
    trainer.finish_run()
