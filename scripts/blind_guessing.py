"""What guessing scores on ModeBench's Graph or Countdown: every well-formed answer goes to the official checker.

python scripts/blind_guessing.py FOLDER [--split 'train[320:]' --train_split 'train[:320]']

The figures are expectations. PCMD weights each prompt by its chance of two successes in the benchmark's 32 samples.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations, product
from statistics import fmean
from typing import Any

from datasets import load_dataset

from maxent_grpo.tasks.modebench import mode_of
from maxent_grpo.tasks.puzzles import Row

SAMPLES = 32

Guesses = Callable[[dict[str, Any]], list[str]]


def digits(puzzle: dict[str, Any]) -> list[str]:
    return list(map("".join, product("123", repeat=puzzle["partial_colors"].count(None))))


def expressions(puzzle: dict[str, Any], signs: str = "+-*/") -> list[str]:
    """The three numbers in any order, joined by any of the signs, without brackets."""
    orders, pairs = permutations(puzzle["numbers"]), product(signs, repeat=2)
    return [f"{a}{first}{b}{second}{c}" for (a, b, c), (first, second) in product(orders, pairs)]


WELL_FORMED: dict[str, Guesses] = {"graph_coloring": digits, "countdown": expressions}
GUESSERS: dict[str, dict[str, Guesses]] = {
    "graph_coloring": {"three random digits": digits},
    "countdown": {"any order and signs": expressions, "only + and -": partial(expressions, signs="+-")},
}


def mode_of_guess(guess: str, row: Row) -> str | None:
    return mode_of(f"\\boxed{{{guess}}}", row)


def without_edges(training: Sequence[Row]) -> Guesses:
    """Graph's guesser that sees only the shown colours, and repeats right answers of training prompts with those.

    Each counts in every order, and under every renaming of the colours. Of all policies that are so blind, this one
    has the highest Σ log p over right answers, which is the goal of `rarity` in large groups.
    """

    def shown(puzzle: dict[str, Any]) -> str:
        return "".join(sorted(str(colour) for colour in puzzle["partial_colors"] if colour))

    right: dict[str, list[str]] = defaultdict(list)
    for row in training:
        puzzle = json.loads(row["answer"])
        answers = [guess for guess in digits(puzzle) if mode_of_guess(guess, row)]
        for names, answer in product(permutations("123"), answers):
            renaming = str.maketrans("123", "".join(names))
            key = "".join(sorted(shown(puzzle).translate(renaming)))
            right[key] += map("".join, permutations(answer.translate(renaming)))
    return lambda puzzle: right[shown(puzzle)] or digits(puzzle)


def figures(rows: Sequence[Row], guesses: Guesses) -> tuple[float, float, float]:
    """mean@8, pass@8 and PCMD of drawing uniformly from each row's guesses, which may repeat."""
    chances, diversities = [], []
    for row in rows:
        drawn, counts = Counter(guesses(json.loads(row["answer"]))), Counter[str]()
        for guess, times in drawn.items():
            if mode := mode_of_guess(guess, row):
                counts[mode] += times
        chances.append(counts.total() / drawn.total())
        diversities.append(1 - sum((count / counts.total()) ** 2 for count in counts.values()))
    has_two = [1 - (1 - p) ** SAMPLES - SAMPLES * p * (1 - p) ** (SAMPLES - 1) for p in chances]
    return fmean(chances), fmean(1 - (1 - p) ** 8 for p in chances), fmean(diversities, has_two)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--split", default="test", help="by default the evaluation prompts")
    parser.add_argument("--train_split", default="train", help="what Graph's guesser without edges is fitted on")
    args = parser.parse_args()
    rows = load_dataset(args.folder, split=args.split).to_list()
    task = rows[0]["modebench_task"]
    guessers = dict(GUESSERS[task])
    if task == "graph_coloring":
        training = load_dataset(args.folder, split=args.train_split).to_list()
        guessers["the shown colours, and no edges"] = without_edges(training)
    print("| blind guessing | mean@8 | pass@8 | PCMD |\n|---|---|---|---|")
    for name, guesses in guessers.items():
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in figures(rows, guesses))} |")


if __name__ == "__main__":
    main()
