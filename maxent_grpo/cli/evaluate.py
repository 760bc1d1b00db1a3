"""`maxent-grpo eval`: score a model on a recipe's evaluation sets."""

from pathlib import Path

from maxent_grpo.cli.progress import Progress
from maxent_grpo.cli.summary import summarise
from maxent_grpo.experiments.evaluate import evaluate_recipe
from maxent_grpo.metrics.names import headline_metrics, metric_label
from maxent_grpo.recipe.reading import Recipe
from maxent_grpo.report.formats import figure
from maxent_grpo.runs.reading import load_run


def evaluate(recipe: Recipe, checkpoints: list[str]) -> int:
    settings = evaluate_recipe(recipe, Progress(), checkpoints)
    if settings.is_main:
        folder = settings.folder
        print(f"\n{_by_step(folder)}{summarise(folder)}\n\nModel:   {settings.model_name}\nResults: {folder}")
    return 0


def _by_step(folder: Path) -> str:
    """A row for each model, where there are more than the first and the last, which the summary shows."""
    run = load_run(folder)
    lines = run.metrics
    if len(lines) <= 2:
        return ""
    logged = {key.removeprefix("eval_") for line in lines.values() for key in line}
    metrics = headline_metrics(logged, run.options.get("verdict_metric"))
    rows = [["step", *map(metric_label, metrics)]]
    for step, line in lines.items():
        rows.append([str(step), *(figure(line[key]) if (key := f"eval_{name}") in line else "-" for name in metrics)])
    return "".join("".join(f"{cell:>15}" for cell in row) + "\n" for row in rows) + "\n"
