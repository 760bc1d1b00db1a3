"""95% intervals for a mean over seeds and prompts.

A plain bootstrap is overconfident with few units: resampling three seeds can never leave their range. So prompts are
resampled, with the spread widened as Student's t widens the normal, and the seeds add a t-distributed term. The
noise of sampling completions is in both terms, which makes an interval over several seeds a little too wide.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

DRAWS = 4000
MIN_PROMPTS = 6  # with fewer, even a change on every prompt fails a sign test at 5%


@dataclass(frozen=True)
class Estimate:
    """A mean and its interval, which one prompt alone does not have."""

    mean: float
    interval: tuple[float, float] | None
    seeds: int
    prompts: int

    @property
    def direction(self) -> int:
        """For a difference: 1 or -1 if it is clearly above or below zero, and 0 if it is within the noise."""
        if self.interval is None or self.prompts < MIN_PROMPTS:
            return 0
        return int(self.interval[0] > 0) - int(self.interval[1] < 0)


def estimate(values: NDArray[np.float64], limits: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """The mean over seeds of each seed's mean over prompts. The same values always give the same interval.

    Args:
        values: (seeds, prompts), NaN where a seed was not evaluated on a prompt. No row or column is all NaN.
        limits: the range that the quantity can take.
    """
    seeds, prompts = values.shape
    seed_means = np.nanmean(values, axis=1)
    mean = float(seed_means.mean())
    if prompts < 2:
        return Estimate(mean, None, seeds, prompts)

    # What each prompt adds to the mean's error. A prompt is resampled whole, with its results under all seeds.
    prompts_of_seed = np.isfinite(values).sum(axis=1, keepdims=True)
    influence = np.nansum((values - seed_means[:, None]) / prompts_of_seed, axis=0) / seeds
    rng = np.random.default_rng(0)
    errors = _resampled_counts(prompts) @ influence.astype(np.float32)
    errors = errors * np.sqrt(prompts / rng.chisquare(prompts - 1, DRAWS))
    if seeds > 1:
        errors = errors + seed_means.std(ddof=1) / np.sqrt(seeds) * _student_t(seeds - 1)
    low, high = np.clip(mean + np.quantile(errors, [0.025, 0.975]), *limits)
    return Estimate(mean, (float(low), float(high)), seeds, prompts)


@lru_cache(maxsize=2)
def _resampled_counts(prompts: int) -> NDArray[np.float32]:
    """(DRAWS, prompts): how often each resample holds each prompt."""
    rng = np.random.default_rng(1)
    counts = np.empty((DRAWS, prompts), dtype=np.float32)
    for row in counts:
        row[:] = np.bincount(rng.integers(prompts, size=prompts), minlength=prompts)
    return counts


@lru_cache
def _student_t(degrees: int) -> NDArray[np.float64]:
    """DRAWS values at evenly spaced quantiles, shuffled: so few random draws would misplace the heavy tails."""
    rng = np.random.default_rng(2)
    return rng.permutation(np.sort(rng.standard_t(degrees, DRAWS * 100))[50::100])
