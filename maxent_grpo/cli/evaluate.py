"""`maxent-grpo eval`: score a model on a recipe's evaluation sets."""

from itertools import count
from pathlib import Path

from accelerate.utils import broadcast_object_list

from maxent_grpo.checks.preflight import prepare
from maxent_grpo.checks.settings import resolve
from maxent_grpo.cli.summary import summarise
from maxent_grpo.experiments.build import build_trainer
from maxent_grpo.experiments.ranks import together
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.runs import folder as run_folder


def evaluate(recipe: Recipe) -> int:
    recipe.values |= {"push_to_hub": False, "resume_from_checkpoint": None}
    if not recipe.is_overridden("report_to"):
        recipe.values["report_to"] = ["none"]  # the recipe's loggers are for its training run
    settings = resolve(recipe)
    config = settings.config
    is_main = config.process_index == 0
    folder = broadcast_object_list([_free_folder(Path(config.output_dir), recipe) if is_main else None])[0]
    config.output_dir = str(folder)
    with together():
        run_folder.check_writable(folder)
        plan = prepare("eval", settings)
    trainer = build_trainer(plan)
    with together():
        if is_main:
            run_folder.clear_logs(folder)
    trainer.evaluate()
    trainer.finish_run()
    if is_main:
        model = settings.model.model_name_or_path or settings.command.model_factory
        print(f"\n{summarise(folder)}\n\nModel:   {model}\nResults: {folder}")
    trainer.end()
    return 0


def _free_folder(output_dir: Path, recipe: Recipe) -> Path:
    """`output_dir`, or a new folder inside it. Only an earlier evaluation is replaced, and only if it was named."""
    holds_logs = any((output_dir / name).exists() for name in ("metrics.jsonl", "recipe.yaml"))
    replaceable = recipe.is_overridden("output_dir") and recipe.path.resolve().parent != output_dir.resolve()
    if not run_folder.holds_training(output_dir) and (replaceable or not holds_logs):
        return output_dir
    return next(folder for number in count(1) if not (folder := output_dir / f"eval-{number}").exists())
