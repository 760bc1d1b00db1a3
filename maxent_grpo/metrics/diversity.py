"""How different the completions of a group are, as tokens."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

Group = Sequence[Sequence[int]]


def distinct_share(group: Group, n: int) -> float | None:
    """Distinct n-grams over all n-grams. None spans two completions."""
    rows = [np.asarray(tokens, dtype=np.int64) for tokens in group if len(tokens) >= n]
    if not rows:
        return None
    base = max(row.max() for row in rows) + 1
    # An n-gram is read as a number of n digits.
    grams = np.concatenate(
        [sum(row[shift : len(row) - n + 1 + shift] * base**shift for shift in range(n)) for row in rows]
    )
    return int(np.count_nonzero(np.diff(np.sort(grams))) + 1) / len(grams)


def jaccard_distance(group: Group) -> float | None:
    """The mean over pairs of completions of 1 − |A ∩ B| / |A ∪ B|."""
    if len(group) < 2:
        return None
    distinct, columns = np.unique(np.concatenate(group), return_inverse=True)
    holds = np.zeros((len(group), len(distinct)))
    holds[np.repeat(np.arange(len(group)), list(map(len, group))), columns] = 1
    common, pairs = holds @ holds.T, np.triu_indices(len(group), 1)
    union = common.diagonal()[:, None] + common.diagonal() - common
    return float(np.mean(1 - common[pairs] / union[pairs]))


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
