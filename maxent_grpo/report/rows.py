"""The rows of a verdict's table."""

from dataclasses import dataclass

from maxent_grpo.metrics.names import metric_label
from maxent_grpo.report.decision import Pairing
from maxent_grpo.report.intervals import Estimate
from maxent_grpo.report.scores import Arm


@dataclass(frozen=True)
class Row:
    """One metric of one arm, against the baseline. `obstacle` says why the two are not comparable."""

    metric: str
    baseline: Estimate | None
    value: Estimate
    difference: Estimate | None
    obstacle: str | None = None

    @property
    def label(self) -> str:
        return metric_label(self.metric)

    @property
    def direction(self) -> int:
        return self.difference.direction if self.difference else 0

    @property
    def reading(self) -> str:
        if self.difference is None:
            return "not comparable" if self.obstacle else "not paired"
        return {1: "higher", -1: "lower", 0: "within the noise"}[self.direction]


def paired_rows(pairing: Pairing, metrics: list[str], benchmark: str | None) -> list[Row]:
    rows = []
    for metric in metrics:
        if value := pairing.arm.mean(metric, benchmark):
            obstacle = pairing.obstacle(metric)
            difference = None if obstacle else pairing.difference(metric, benchmark)
            rows.append(Row(metric, pairing.baseline.mean(metric, benchmark), value, difference, obstacle))
    return rows


def own_rows(arm: Arm, metrics: list[str], benchmark: str | None) -> list[Row]:
    return [Row(metric, None, value, None) for metric in metrics if (value := arm.mean(metric, benchmark))]
