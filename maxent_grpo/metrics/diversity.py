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


def diversity_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the groups for which a measure is defined. `groups` holds the live rows only."""
    measures = {
        "distinct_1": [distinct_share(group, 1) for group in groups],
        "distinct_2": [distinct_share(group, 2) for group in groups],
        "jaccard": [jaccard_distance(group) for group in groups],
    }
    metrics = {}
    for name, values in measures.items():
        defined = [(value, len(group)) for value, group in zip(values, groups, strict=True) if value is not None]
        if defined:
            figures, sizes = zip(*defined, strict=True)
            metrics[f"completions/diversity/{name}"] = fmean(figures)
            metrics[f"completions/diversity/{name}_micro"] = fmean(figures, sizes)
    return metrics
