"""The statistics behind a verdict: one metric decides, on all prompts together and on each benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from maxent_grpo.metrics.names import find_metric, pass_at_ks
from maxent_grpo.report.intervals import RISK, Estimate
from maxent_grpo.report.scores import Arm, paired

Outcome = Literal["helped", "hurt", "mixed", "unclear"]

_BENCHMARKS_SHARE = 0.2  # of the risk of a false difference; all prompts together have the rest
# Where the deciding metric shows nothing, a fall in pass@k at large k must be this much surer to count by itself.
_ALONE = 25


class Change(NamedTuple):
    """A clear difference. `benchmark` is None for all prompts together."""

    metric: str
    benchmark: str | None


@dataclass(frozen=True)
class Decision:
    gains: list[Change]
    losses: list[Change]

    @property
    def outcome(self) -> Outcome:
        if self.gains:
            return "mixed" if self.losses else "helped"
        return "hurt" if self.losses else "unclear"


class Pairing:
    """An arm against its baseline, on the seeds and prompts that they share.

    Args:
        named: the metric that is to decide, as the user wrote it.
        looks: the number of checkpoints of which the arm is the best on these very prompts.
    """

    def __init__(self, arm: Arm, baseline: Arm, named: str | None = None, looks: int = 1) -> None:
        self.arm, self.baseline = paired(arm, baseline)
        self.named, self.looks = named, looks
        self.metrics = self.arm.metrics & self.baseline.metrics
        self.benchmarks = sorted(self.arm.benchmarks) if len(self.arm.benchmarks) > 1 else []

    @cached_property
    def metric(self) -> str:
        """The metric that decides: the named one, else pass@1, else what there is in its place."""
        if self.named and (found := find_metric(self.named, self.metrics)):
            return found
        rate = "pass_at_1" if "pass_at_1" in self.metrics else "greedy/pass_at_1"
        if self.arm.conditions.judges or self.baseline.conditions.judges:
            return rate
        # A graded reward may never reach the threshold of success, or always. Then there are no successes to compare.
        rates = {row.get(rate) for s in (*self.arm.seeds, *self.baseline.seeds) for row in s.prompts.values()}
        return "reward" if rates in ({0}, {1}) else rate

    @cached_property
    def guard(self) -> str | None:
        """pass@k at the largest k, whose fall is the loss of exploration. It never gives a win."""
        ks = pass_at_ks(self.metrics)
        return None if not ks or (guard := f"pass_at_{ks[-1]}") == self.metric or ks == [1] else guard

    def obstacle(self, metric: str) -> str | None:
        return self.arm.conditions.obstacle(self.baseline.conditions, metric)

    def difference(self, metric: str, benchmark: str | None) -> Estimate | None:
        """With the interval that the verdict read, so that the table and the words agree."""
        if metric not in (self.metric, self.guard):
            return self.arm.minus(self.baseline, metric, benchmark)
        strict = metric == self.metric and not self._differs
        risk = self._first_risk(benchmark) if strict else self._later_risk(benchmark)
        return self.arm.minus(self.baseline, metric, benchmark, risk)

    def decide(self) -> Decision:
        """First whether the two differ at all, at a risk of 5% for all tests together; then where and which way."""
        if self.obstacle(self.metric):
            return Decision([], [])
        gains, losses = self._changes(self.metric, self._later_risk) if self._differs else ([], [])
        if self.guard is None or self.obstacle(self.guard):
            return Decision(gains, losses)
        if not self._differs:
            return Decision([], self._changes(self.guard, lambda place: self._first_risk(place) / _ALONE)[1])
        wider, narrower = self._changes(self.guard, self._later_risk)
        # Less accuracy for more exploration is a trade, as the reverse is.
        return Decision(gains or wider, losses + narrower)

    @cached_property
    def _differs(self) -> bool:
        """A clear gain beside a clear loss counts too: chance gives both about once in a thousand."""
        if any(self._changes(self.metric, self._first_risk)):
            return True
        return bool(self.benchmarks) and all(self._changes(self.metric, self._later_risk))

    def _first_risk(self, benchmark: str | None) -> float:
        if not self.benchmarks:
            return self._later_risk(None)
        return self._later_risk(benchmark) * (_BENCHMARKS_SHARE if benchmark else 1 - _BENCHMARKS_SHARE)

    def _later_risk(self, benchmark: str | None) -> float:
        return RISK / self.looks / (len(self.benchmarks) if benchmark else 1)

    def _changes(self, metric: str, risk: Callable[[str | None], float]) -> tuple[list[Change], list[Change]]:
        """Where the metric is clearly higher, and where it is clearly lower."""
        found: dict[int, list[Change]] = {1: [], 0: [], -1: []}
        for benchmark in [None, *self.benchmarks]:
            difference = self.arm.minus(self.baseline, metric, benchmark, risk(benchmark))
            found[difference.direction if difference else 0].append(Change(metric, benchmark))
        return found[1], found[-1]
