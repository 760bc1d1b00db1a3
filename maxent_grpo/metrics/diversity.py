"""How different the completions of a group are, as tokens."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

Group = Sequence[Sequence[int]]


def distinct_share(group: Group, n: int) -> float | None:
    """Distinct n-grams over all n-grams. None spans two completions."""
    grams = [gram for tokens in group for gram in zip(*(tokens[shift:] for shift in range(n)), strict=False)]
    return len(set(grams)) / len(grams) if grams else None


def jaccard_distance(group: Group) -> float | None:
    """The mean over pairs of completions of 1 − |A ∩ B| / |A ∪ B|."""
    distances = []
    for first, second in combinations(map(set, group), 2):
        common = len(first & second)
        distances.append(1 - common / (len(first) + len(second) - common))
    return fmean(distances) if distances else None


def group_diversity(group: Group) -> tuple[dict[str, float | None], int]:
    """The measures of one group's live rows, and their number."""
    distinct = {f"distinct_{n}": distinct_share(group, n) for n in (1, 2)}
    return distinct | {"jaccard": jaccard_distance(group)}, len(group)


def diversity_metrics(groups: Sequence[tuple[dict[str, float | None], int]]) -> dict[str, float]:
    """From each `group_diversity`, the means over the groups for which a measure is defined."""
    metrics = {}
    for name in groups[0][0]:
        if defined := [(value, size) for measures, size in groups if (value := measures[name]) is not None]:
            figures, sizes = zip(*defined, strict=True)
            metrics[f"completions/diversity/{name}"] = fmean(figures)
            metrics[f"completions/diversity/{name}_micro"] = fmean(figures, sizes)
    return metrics
