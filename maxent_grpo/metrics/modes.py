"""How a prompt's successes spread over its modes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean


def mode_counts(modes: Iterable[str | None]) -> list[int]:
    """The number of successes in each mode, largest first. A failure's mode is None."""
    return [count for _, count in Counter(mode for mode in modes if mode is not None).most_common()]


def pcmd(counts: Sequence[int]) -> float | None:
    """The chance that two successes differ in mode, 1 − Σ n(n−1) / (K(K−1)), or None with fewer than two.

    From d'Aliberti et al., "Measuring and Mitigating Solution Mode Collapse in RLVR".
    """
    successes = sum(counts)
    return 1 - sum(n * (n - 1) for n in counts) / (successes * (successes - 1)) if successes > 1 else None


def mode_metrics(groups: Sequence[Sequence[int]]) -> dict[str, float]:
    """Training's figures, from each group's `mode_counts`."""
    defined = [value for value in map(pcmd, groups) if value is not None]
    return {"modes/distinct": fmean(map(len, groups))} | ({"modes/pcmd": fmean(defined)} if defined else {})
