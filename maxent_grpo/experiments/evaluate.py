"""Score a model on a recipe's evaluation sets."""

from itertools import count
from pathlib import Path

from transformers import TrainerCallback

from maxent_grpo.checks.preflight import prepare
from maxent_grpo.checks.settings import Settings, resolve
from maxent_grpo.experiments.build import build_trainer
from maxent_grpo.ranks import Ranks
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.runs import folder as run_folder


def evaluate_recipe(recipe: Recipe, progress: TrainerCallback) -> Settings:
    """Evaluate, and return the settings, whose `folder` holds the results."""
    recipe.values |= {"push_to_hub": False, "resume_from_checkpoint": None}
    if not recipe.is_overridden("report_to"):
        recipe.values["report_to"] = ["none"]  # the recipe's loggers are for its training run
    settings = resolve(recipe)
    folder = Ranks().gather([_free_folder(settings.folder, recipe)] if settings.is_main else [])[0]
    settings.config.output_dir = str(folder)
    with Ranks().together():
        run_folder.check_writable(folder)
        plan = prepare("eval", settings)
    trainer = build_trainer(plan, progress)
    with Ranks().together():
        if settings.is_main:
            run_folder.clear_logs(folder)
    trainer.evaluate()
    trainer.finish_run()
    trainer.end()
    return settings


def _free_folder(output_dir: Path, recipe: Recipe) -> Path:
    """`output_dir`, or a new folder inside it. Only an earlier evaluation is replaced, and only if it was named."""
    holds_logs = any((output_dir / name).exists() for name in ("metrics.jsonl", "recipe.yaml"))
    replaceable = recipe.is_overridden("output_dir") and recipe.path.resolve().parent != output_dir.resolve()
    if not run_folder.holds_training(output_dir) and (replaceable or not holds_logs):
        return output_dir
    return next(folder for number in count(1) if not (folder := output_dir / f"eval-{number}").exists())
