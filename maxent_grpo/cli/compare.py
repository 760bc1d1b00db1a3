"""`maxent-grpo compare`: train recipes over several seeds and report their paired differences."""

import argparse
import logging
import os
import sys
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.recipe.overrides import split_overrides
from maxent_grpo.recipe.paths import find_recipe
from maxent_grpo.report.comparison import Comparison
from maxent_grpo.runs.reading import Run, load_run

logger = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    parser = _parser()
    args, words = parser.parse_known_args(argv)
    sources = list(takewhile(lambda word: not word.startswith("-"), words))
    if not sources:
        parser.error("name the recipes, before any option")
    overrides = words[len(sources) :]
    if "seed" in split_overrides(overrides):
        raise UserError("--seed would give every run the same seed. Write --seeds 1 2 3.")
    seeds = list(dict.fromkeys(seed for group in args.seeds for seed in group))
    recipes = _named([find_recipe(source) for source in sources])
    folder = args.output_dir.expanduser()

    environment = dict(os.environ)  # before a config is built, which writes its precision and engine there
    with redirect_stdout(sys.stderr):  # libraries and the user's own code may print
        from maxent_grpo.experiments.trials import plan_trials, train  # only now, so that help does not wait for torch

        trials = plan_trials(recipes, seeds, folder, overrides)
    runs: dict[str, list[Run]] = {name: [] for name in recipes}
    for number, trial in enumerate(trials, start=1):
        action = "already finished" if trial.finished else f"training in {trial.folder}"
        logger.info("[%d/%d] %s: %s", number, len(trials), trial.label, action)
        if not trial.finished and (status := train(trial, environment)):
            logger.warning("%s did not finish. The same command carries on from there.", trial.label)
            return status
        runs[trial.name].append(load_run(trial.folder, trial.label))

    comparison = Comparison(runs)
    print(comparison.text())
    print(f"\nReport: {comparison.write(folder)}")
    return 0


def _named(paths: list[Path]) -> dict[str, Path]:
    """Recipes by the name of their file, with as many of its folders as tell it from the others."""
    parts = [path.resolve().with_suffix("").parts[1:] for path in paths]
    recipes = {}
    for path, own in zip(paths, parts, strict=True):
        if parts.count(own) > 1:
            raise UserError(f"{path} is named twice. To vary an option, write a second recipe that `extends` it.")
        depth = 1
        while any(other != own and other[-depth:] == own[-depth:] for other in parts):
            depth += 1
        recipes["/".join(own[-depth:])] = path
    return recipes


def _seeds(word: str) -> list[int]:
    texts = word.strip("[]").replace(",", " ").split()
    if not texts or not all(text.isdecimal() for text in texts):
        raise argparse.ArgumentTypeError(f"{word!r} is not a seed. Write: RECIPE RECIPE --seeds 1 2 3")
    return [int(text) for text in texts]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="maxent-grpo compare",
        usage="%(prog)s RECIPE... [--seeds N...] [--output_dir DIR] [--key value ...]",
        description="Train each recipe with each seed, and report its paired differences from the first recipe. "
        "Any --key value applies to all recipes. Run again, the command keeps the finished runs and resumes the rest.",
        allow_abbrev=False,
    )
    parser.add_argument("--seeds", nargs="+", type=_seeds, default=[[1, 2, 3]], metavar="N", help="default: 1 2 3")
    parser.add_argument(
        "--output_dir",
        "--output-dir",
        type=Path,
        default=Path("runs/compare"),
        metavar="DIR",
        help="holds RECIPE/seed-N for each run, and the report; default: %(default)s",
    )
    return parser
