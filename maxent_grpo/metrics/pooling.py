"""Figures over a whole evaluation, gathered batch by batch in constant memory."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_PER_TOKEN_METRICS = ("entropy", "kl")


@dataclass
class _Running:
    """A weighted mean and the squares about it, by Welford's update."""

    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, value: float, weight: float = 1.0) -> None:
        if math.isnan(value):
            return
        self.weight, self.total = self.weight + weight, self.total + weight * value
        gap, self.mean = value - self.mean, self.total / self.weight
        self.squares += weight * gap * (value - self.mean)
        self.least, self.most = min(self.least, value), max(self.most, value)


class BatchFigures:
    """TRL's figures over the whole set. It would give a short last batch the weight of a full one."""

    def __init__(self) -> None:
        self._figures: dict[str, _Running] = defaultdict(_Running)

    def add(self, figures: Mapping[str, float], prompts: int, tokens: int) -> None:
        for name, value in figures.items():
            weight = max(1, tokens) if name in _PER_TOKEN_METRICS else prompts
            self._figures[name].add(value, 1 if _kind(name) == "count" else weight)

    def pooled(self) -> dict[str, float]:
        return {
            name: {"min": seen.least, "max": seen.most, "count": seen.total, "mean": seen.mean}[_kind(name)]
            for name, seen in self._figures.items()
            if seen.weight
        }


class RewardFigures:
    """The spread of the total reward, and each function's mean and spread, over the completions that it scored."""

    def __init__(self, names: Sequence[str]) -> None:
        self._total, self._functions = _Running(), [(name, _Running()) for name in names]

    def add(self, total: float, rewards: Sequence[float]) -> None:
        self._total.add(total)
        for (_, seen), reward in zip(self._functions, rewards, strict=True):
            seen.add(reward)

    def pooled(self) -> dict[str, float]:
        """NaN for a figure that has too few values."""
        figures = {"reward_std": _std(self._total)}
        for name, seen in self._functions:
            figures |= {
                f"rewards/{name}/mean": seen.mean if seen.weight else math.nan,
                f"rewards/{name}/std": _std(seen),
            }
        return figures


def _std(seen: _Running) -> float:
    return math.sqrt(max(seen.squares, 0.0) / (seen.weight - 1)) if seen.weight > 1 else math.nan


def _kind(name: str) -> str:
    words = [] if name.startswith("rewards/") else name.replace("/", "_").split("_")
    return next((kind for kind in ("min", "max", "count") if kind in words), "mean")
