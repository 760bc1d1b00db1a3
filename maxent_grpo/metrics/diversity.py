"""How different the completions of a group are, as tokens."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

Group = Sequence[Sequence[int]]


def group_diversity(group: Group) -> tuple[dict[str, float | None], int]:
    """The measures of one group's live rows, and their number. No n-gram spans two completions."""
    if not group:
        return dict.fromkeys(("distinct_1", "distinct_2", "jaccard")), 0
    rows = np.repeat(np.arange(len(group)), list(map(len, group)))
    tokens, kinds = _renumbered(np.concatenate(group))
    # A pair is read as a number of two digits, in the narrowest type that holds it, which sorts fastest.
    pairs = (tokens[:-1] * kinds + tokens[1:])[rows[:-1] == rows[1:]].astype(np.min_scalar_type(max(kinds**2, 2**16)))
    measures = {
        "distinct_1": kinds / len(tokens),
        "distinct_2": int(np.count_nonzero(np.diff(np.sort(pairs))) + 1) / len(pairs) if len(pairs) else None,
        "jaccard": _jaccard_distance(rows, tokens, kinds) if len(group) > 1 else None,
    }
    return measures, len(group)


def _renumbered(ids: np.ndarray) -> tuple[np.ndarray, int]:
    """The ids as 0, 1, 2 and so on, and how many differ. It needs no sorting."""
    ids, places = ids - ids.min(), np.arange(len(ids))
    table = np.empty(ids.max() + 1, dtype=np.int64)
    table[ids] = places
    distinct = ids[table[ids] == places]
    table[distinct] = places[: len(distinct)]
    return table[ids], len(distinct)


def _jaccard_distance(rows: np.ndarray, tokens: np.ndarray, kinds: int) -> float:
    """The mean over pairs of completions of 1 − |A ∩ B| / |A ∪ B|."""
    holds = np.zeros((rows[-1] + 1, kinds), dtype=np.float32)
    holds[rows, tokens] = 1
    common, pairs = (holds @ holds.T).astype(np.float64), np.triu_indices(len(holds), 1)
    union = common.diagonal()[:, None] + common.diagonal() - common
    return float(np.mean(1 - common[pairs] / union[pairs]))


def diversity_metrics(groups: Sequence[tuple[dict[str, float | None], int]]) -> dict[str, float]:
    """From each `group_diversity`, the means over the groups for which a measure is defined."""
    metrics = {}
    for name in groups[0][0]:
        if defined := [(value, size) for measures, size in groups if (value := measures[name]) is not None]:
            figures, sizes = zip(*defined, strict=True)
            metrics[f"completions/diversity/{name}"] = fmean(figures)
            metrics[f"completions/diversity/{name}_micro"] = fmean(figures, sizes)
    return metrics
