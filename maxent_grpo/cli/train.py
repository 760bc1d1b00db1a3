"""`maxent-grpo train`: evaluate, train, evaluate, save, report, and push if asked."""

from pathlib import Path

from maxent_grpo.cli.progress import Progress
from maxent_grpo.cli.summary import summarise
from maxent_grpo.experiments.train import train_recipe
from maxent_grpo.recipe.reading import Recipe


def train(recipe: Recipe, *, overwrite: bool) -> int:
    def show(folder: Path, report: Path) -> None:
        print(f"\n{summarise(folder)}\n\nModel:  {folder}\nReport: {report}", flush=True)

    stop_signal = train_recipe(recipe, overwrite=overwrite, progress=Progress(), on_finished=show)
    return 0 if stop_signal is None else 128 + stop_signal
