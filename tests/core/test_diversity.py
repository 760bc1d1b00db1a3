"""The vectorised measures of diversity equal their definitions on sets."""

import random
from array import array
from itertools import combinations, pairwise
from statistics import fmean

import pytest

from maxent_grpo.metrics.diversity import group_diversity


@pytest.mark.parametrize("seed", range(20))
def test_they_equal_a_plain_loop(seed):
    rng = random.Random(seed)
    group = [rng.choices([0, 1, 7, 262_000], k=rng.randint(1, 6)) for _ in range(rng.randint(0, 5))]
    words, pairs = [token for row in group for token in row], [pair for row in group for pair in pairwise(row)]
    distances = [1 - len(a & b) / len(a | b) for a, b in combinations(map(set, group), 2)]
    expected = {
        "distinct_1": len(set(words)) / len(words) if words else None,
        "distinct_2": len(set(pairs)) / len(pairs) if pairs else None,
        "jaccard": fmean(distances) if distances else None,
    }
    assert group_diversity([array("i", row) for row in group]) == (pytest.approx(expected), len(group))
