"""What guessing scores on ModeBench's Graph or Countdown: every well-formed answer goes to the official checker.

python scripts/blind_guessing.py FOLDER [--split 'train[320:]']

The figures are expectations. PCMD weights each prompt by its chance of two successes in the benchmark's 32 samples.
"""

import argparse
import json
from collections import Counter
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


def figures(rows: Sequence[Row], guesses: Guesses) -> tuple[float, float, float]:
    """mean@8, pass@8 and PCMD of drawing uniformly from each row's guesses."""
    chances, diversities = [], []
    for row in rows:
        modes = [mode_of(f"\\boxed{{{guess}}}", row) for guess in guesses(json.loads(row["answer"]))]
        counts = Counter(filter(None, modes))
        chances.append(counts.total() / len(modes))
        diversities.append(1 - sum((count / counts.total()) ** 2 for count in counts.values()))
    has_two = [1 - (1 - p) ** SAMPLES - SAMPLES * p * (1 - p) ** (SAMPLES - 1) for p in chances]
    return fmean(chances), fmean(1 - (1 - p) ** 8 for p in chances), fmean(diversities, has_two)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--split", default="test", help="by default the evaluation prompts")
    args = parser.parse_args()
    rows = load_dataset(args.folder, split=args.split).to_list()
    print("| blind guessing | mean@8 | pass@8 | PCMD |\n|---|---|---|---|")
    for name, guesses in GUESSERS[rows[0]["modebench_task"]].items():
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in figures(rows, guesses))} |")


if __name__ == "__main__":
    main()
