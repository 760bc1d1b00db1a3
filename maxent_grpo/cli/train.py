"""`maxent-grpo train`: evaluate, train, evaluate, save, report, and push if asked."""

import logging
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from safetensors import SafetensorError

from maxent_grpo.checks.preflight import Plan, prepare
from maxent_grpo.checks.settings import Settings, resolve
from maxent_grpo.cli.summary import summarise
from maxent_grpo.errors import RunError
from maxent_grpo.experiments.build import build_trainer
from maxent_grpo.experiments.ranks import together
from maxent_grpo.experiments.start import Start, choose_start
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.report.report import write_report
from maxent_grpo.runs import folder as run_folder
from maxent_grpo.trainer.hub import check_hub_access

logger = logging.getLogger(__name__)


def train(recipe: Recipe, *, overwrite: bool) -> int:
    settings = resolve(recipe)
    config, folder = settings.config, Path(settings.config.output_dir)
    start = _agree_on_start(recipe, settings, overwrite)
    if start.is_over:
        logger.info("The run in %s has already finished, so there is nothing to train.", folder)
        _print_outcome(settings)
        return 0
    with together():
        plan = prepare("train", settings)
    if config.push_to_hub:
        check_hub_access(config)
    trainer = build_trainer(plan)
    with together():  # only now, so that a run that cannot start destroys nothing
        if config.should_save and start.checkpoint is None:
            run_folder.clear_run(folder)

    # Inside `train`, because DeepSpeed cannot train a model that it has first set up for inference.
    trainer.args.eval_on_start = bool(plan.eval_sets) and start.checkpoint is None
    trainer.finishes_run = False
    trainer.train(resume_from_checkpoint=start.checkpoint)
    if trainer.stop_signal is not None:
        return 128 + trainer.stop_signal
    _finish(trainer, plan)
    return 0


def _agree_on_start(recipe: Recipe, settings: Settings, overwrite: bool) -> Start:
    """The main rank alone looks at `output_dir`, and no rank writes there before it has."""
    with together():
        start = choose_start(recipe, settings, overwrite) if settings.config.process_index == 0 else None
    return broadcast_object_list([start])[0]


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
    if plan.eval_sets and (settings.config.load_best_model_at_end or not _evaluated_last_step(trainer.state)):
        trainer.evaluate()
    trainer.create_model_card()
    trainer.finish_run()
    _print_outcome(settings)
    if settings.config.push_to_hub:
        commit = trainer.push_to_hub()
        if commit is not None:
            print(f"Hub:    {commit.commit_url}")
    trainer.end()


def _evaluated_last_step(state: Any) -> bool:
    lines = (line for line in state.log_history if line["step"] == state.global_step)
    return any(key.startswith("eval_") for line in lines for key in line)


def _print_outcome(settings: Settings) -> None:
    if settings.config.process_index == 0:
        folder = Path(settings.config.output_dir)
        print(f"\n{summarise(folder)}\n\nModel:  {folder}\nReport: {write_report([folder])}", flush=True)
