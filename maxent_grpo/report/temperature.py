"""Was it just temperature? Two models at equal pass@1, each with its curve over `eval_temperatures`.

Sampling colder trades pass@k for pass@1 without any training. So a model has gained something only if, at the same
pass@1, it has a higher pass@k or coverage than the other has at whichever temperature gives it that pass@1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from maxent_grpo.metrics.names import headline_metrics, metric_label
from maxent_grpo.report.formats import figure, format_difference, format_interval, listed
from maxent_grpo.report.intervals import RISK, Estimate
from maxent_grpo.report.scores import Arm, Term, paired, weighted_sum

Curve = Mapping[float, Arm]  # by temperature
Position = Literal["along", "above", "below", "across", "beyond", "short"]

_ACCURACY = "pass_at_1"
_POINTS_BETWEEN = 50  # two evaluated temperatures


@dataclass(frozen=True)
class Match:
    """A model at one temperature, against the baseline at the temperature that gives it the same pass@1.

    Attributes:
        position: `beyond` or `short` if its pass@1 is above or below all of the baseline's. It then has no
            differences, and `baseline_temperature` is the one that comes nearest.
        baseline_accuracy: the baseline's pass@1 at `baseline_temperature`.
    """

    temperature: float
    accuracy: float
    baseline_temperature: float
    baseline_accuracy: float
    position: Position
    differences: dict[str, Estimate]


@dataclass(frozen=True)
class TemperatureFinding:
    """`position` is that of the model at the temperature of its main evaluation."""

    position: Position
    sentence: str
    matches: list[Match]

    @property
    def explains_it(self) -> bool:
        return self.position in ("along", "below")


def curve_metrics(metrics: set[str]) -> list[str]:
    """What is set against pass@1: pass@k at the largest k, and coverage."""
    return [key for key in headline_metrics(metrics) if key != _ACCURACY and key.startswith(("pass", "coverage"))]


def at_equal_accuracy(
    curve: Curve, main: float, baseline: Curve, rivals: tuple[str, str] | None
) -> TemperatureFinding | None:
    """None where there is no curve to compare with. `rivals` names the two, unless the baseline is the start."""
    if len(baseline) < 2 or main not in curve:
        return None
    matches = [match for temperature in sorted(curve) if (match := _match(temperature, curve[temperature], baseline))]
    if (own := next((match for match in matches if match.temperature == main), None)) is None:
        return None
    sentences = [_sentence(own, rivals)]
    if not own.differences and (met := [match for match in matches if match.differences]):
        nearest = min(met, key=lambda match: abs(match.temperature - main))
        sentences += ["The curves do meet at another temperature.", _sentence(nearest, rivals)]
    if own.position == "beyond" and own.baseline_temperature == min(baseline):
        sentences.append("A colder one might get there: add it to eval_temperatures.")
    return TemperatureFinding(own.position, " ".join(sentences), matches)


def _match(temperature: float, arm: Arm, baseline: Curve) -> Match | None:
    temperatures = np.array(sorted(baseline))
    arm, *points = paired(arm, *(baseline[each] for each in sorted(baseline)))
    shared = arm.metrics.intersection(*(point.metrics for point in points))
    metrics = [key for key in curve_metrics(shared) if not arm.conditions.obstacle(points[0].conditions, key)]
    accuracy = arm.mean(_ACCURACY)
    if not (metrics and accuracy and all(arm.minus(point, _ACCURACY) for point in points)):
        return None
    means = {key: np.array([_mean(point, key) for point in points]) for key in [_ACCURACY, *metrics]}
    nearest = int(np.abs(means[_ACCURACY] - accuracy.mean).argmin())
    if means[_ACCURACY].min() < accuracy.mean < means[_ACCURACY].max():
        weights, slopes = _crossing(np.log(temperatures), means, accuracy.mean, metrics)
        # The curve between two points is not known. How far another scale would move it counts as doubt.
        doubt = _crossing(temperatures, means, accuracy.mean, metrics)[0] - weights
    else:
        gap = arm.minus(points[nearest], _ACCURACY)
        if gap and gap.direction:
            there = float(temperatures[nearest]), float(means[_ACCURACY][nearest])
            return Match(temperature, accuracy.mean, *there, "beyond" if gap.direction > 0 else "short", {})
        weights, slopes = np.eye(len(points))[nearest], dict.fromkeys(metrics, 0.0)
        doubt = np.zeros(len(points))

    differences = {}
    for metric in metrics:
        # The terms in pass@1 sum to nothing. They carry the doubt about where on the curve the match lies.
        signed = [(1.0, arm), *zip(-weights, points, strict=True)]
        terms = [Term(weight, own, metric) for weight, own in signed]
        terms += [Term(-slopes[metric] * weight, own, _ACCURACY) for weight, own in signed]
        if difference := weighted_sum(terms, None, (-1, 1), RISK / len(metrics)):
            differences[metric] = _widened(difference, abs(float(doubt @ means[metric])))
    directions = {difference.direction for difference in differences.values()}
    position: Position = "along"
    if directions - {0}:
        position = "across" if {1, -1} <= directions else "above" if 1 in directions else "below"
    there = float(weights @ temperatures), float(weights @ means[_ACCURACY])
    return Match(temperature, accuracy.mean, *there, position, differences)


def _widened(difference: Estimate, margin: float) -> Estimate:
    low, high = difference.interval or (-1.0, 1.0)
    return replace(difference, interval=(max(-1.0, low - margin), min(1.0, high + margin)))


def _mean(arm: Arm, metric: str) -> float:
    return mean.mean if (mean := arm.mean(metric)) else np.nan


def _crossing(
    temperatures: NDArray[np.float64], means: dict[str, NDArray[np.float64]], accuracy: float, metrics: list[str]
) -> tuple[NDArray[np.float64], dict[str, float]]:
    """The weights of the evaluated temperatures that give this pass@1, and each metric's slope against it there.

    pass@1 may rise and fall again with the temperature. Of several crossings, the baseline gets its best.
    """
    path = _interpolation(temperatures)
    gaps = path @ means[_ACCURACY] - accuracy
    crossings = np.flatnonzero((gaps[:-1] < 0) != (gaps[1:] < 0))
    place = max(crossings, key=lambda place: path[place] @ means[metrics[0]])
    stride, rise = path[place + 1] - path[place], gaps[place + 1] - gaps[place]
    return path[place] - stride * gaps[place] / rise, {key: float(stride @ means[key] / rise) for key in metrics}


def _interpolation(temperatures: NDArray[np.float64]) -> NDArray[np.float64]:
    """(fine temperatures, evaluated temperatures): the weights of a parabola through each two and a neighbour.

    A straight line would cut below the bend of the curve, and so make any point on the curve look better than it.
    """
    count, pieces = len(temperatures), []
    for low in range(count - 1):
        fine = np.linspace(temperatures[low], temperatures[low + 1], _POINTS_BETWEEN, endpoint=False)
        neighbours = [place for place in (low - 1, low + 2) if 0 <= place < count]
        # The farther neighbour, since one that is close to an end would magnify the noise.
        neighbours.sort(key=lambda place: -np.abs(temperatures[[low, low + 1]] - temperatures[place]).min())
        used = [low, low + 1, *neighbours[:1]]
        piece = np.zeros((len(fine), count))
        piece[:, used] = np.vander(fine, len(used)) @ np.linalg.inv(np.vander(temperatures[used]))
        pieces.append(piece)
    return np.concatenate([*pieces, np.eye(count)[-1:]])


def _sentence(match: Match, rivals: tuple[str, str] | None) -> str:
    model, baseline = rivals or ("the trained model", "the start")
    has = f"at T = {match.temperature:g}, {model} has a pass@1 of {figure(match.accuracy)}"
    if not match.differences:
        word = "higher" if match.position == "beyond" else "lower"
        return (
            f"No temperature that was tried explains it: {has}, {word} than {baseline} has at any "
            f"({figure(match.baseline_accuracy)} at T = {match.baseline_temperature:g})."
        )
    along = f"{model} lies on the curve of {baseline}" if rivals else "training only moved along the start's curve"
    opening = {
        "along": f"As far as these prompts can tell, {along}",
        "above": "It is more than temperature",
        "below": f"A change of temperature would have served {baseline} better",
        "across": "At equal pass@1 the measures disagree",
    }[match.position]
    gaps = (
        f"{format_difference(gap)} {format_interval(gap, '+')} in {metric_label(metric)}"
        for metric, gap in match.differences.items()
    )
    return (
        f"{opening}: {has}, and {baseline} has {figure(match.baseline_accuracy)} at T ≈ "
        f"{match.baseline_temperature:.2g}. There the difference is {listed(gaps)}."
    )
