"""The report's charts, as plotly traces and layouts."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maxent_grpo.report.intervals import Estimate
from maxent_grpo.report.scores import Arm, headline_metrics, metric_label, pass_at_ks
from maxent_grpo.runs.reading import Run

Trace = dict[str, Any]

MAX_POINTS = 400  # of one curve
MAX_RUNS_WITH_RAW_CURVES = 4
SMOOTH_FROM = 20  # points; a shorter curve is drawn as it is
# Told apart with the common colour-vision deficiencies, for the first six at least.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#7a8b00", "#222222")
UNTRAINED_COLOR = "#8a94a3"

_CURVES = {
    "Training": {
        "reward": "Reward",
        "entropy": "Entropy (nats a token)",
        "kl": "KL to the reference",
        "completions/mean_length": "Completion length (tokens)",
        "frac_reward_zero_std": "Share of tied groups",
        "completions/clipped_ratio": "Share of truncated completions",
        "loss": "Loss",
        "grad_norm": "Gradient norm",
    },
    "Diversity within a group": {
        "completions/diversity/distinct_1": "Distinct tokens",
        "completions/diversity/distinct_2": "Distinct token pairs",
        "completions/diversity/jaccard": "Jaccard distance",
        "seed_grpo/semantic_entropy_mean": "Semantic entropy",
    },
    "Controllers": {
        "beta": "β (KL coefficient)",
        "tau": "τ (weight temperature)",
        "maxent/alpha": "α (entropy coefficient)",
        "weight_entropy": "Entropy of the weights",
        "maxent/listwise_active_group_frac": "Share of active groups",
        "maxent/skipped_steps": "Skipped steps",
    },
}
_EXACT = ("beta", "tau", "maxent/alpha", "maxent/skipped_steps")  # set, not measured: never smoothed, and 0 is off


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Trace]
    layout: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Drawn:
    """An arm, and how it is drawn."""

    arm: Arm
    color: str
    faded: bool = False


def color_of(index: int) -> str:
    return COLORS[index % len(COLORS)]


def training_charts(runs: Sequence[tuple[Run, str]]) -> dict[str, list[Chart]]:
    """The curves of runs, each given with its colour, by section. A metric that no run logged has no chart."""
    sections: dict[str, list[Chart]] = {}
    for section, titles in _CURVES.items():
        for key, title in titles.items():
            if key in _EXACT and not any(any(run.series(key)[1]) for run, _ in runs):
                continue
            raw_too = len(runs) <= MAX_RUNS_WITH_RAW_CURVES
            traces = [t for run, color in runs for t in _curve(run, key, color, key not in _EXACT, raw_too)]
            if traces:
                sections.setdefault(section, []).append(Chart(title, traces, _curve_axes(traces)))
    return sections


def evaluation_curves(runs: Sequence[tuple[Run, str]]) -> list[Chart]:
    """The evaluation metrics over training, where there is more to them than a before and an after."""
    keys = {key for run, _ in runs for line in run.metrics.values() for key in line if key.startswith("eval_")}
    charts = []
    for metric in headline_metrics({key.removeprefix("eval_") for key in keys}):
        key = f"eval_{metric}"
        if any(len(run.series(key)[0]) > 2 for run, _ in runs):
            traces = [trace for run, color in runs for trace in _curve(run, key, color, smooth=False, raw_too=False)]
            charts.append(Chart(metric_label(metric), traces, _axes("step")))
    return charts


def pass_at_k_chart(arms: Sequence[Drawn]) -> list[Chart]:
    """pass@k against k; no chart if nothing was sampled."""
    traces, ticks = [], set[int]()
    for drawn in arms:
        points = {k: mean for k in pass_at_ks(drawn.arm.metrics()) if (mean := drawn.arm.mean(f"pass_at_{k}"))}
        if points:
            ticks |= points.keys()
            line = {"color": drawn.color, "dash": "dot" if drawn.faded else "solid"}
            values = {"x": list(points), "y": [point.mean for point in points.values()]}
            bars = _error_bars(list(points.values()), drawn.color)
            traces.append({**_marked(drawn), **values, "mode": "lines+markers", "line": line, "error_y": bars})
    layout = _axes("k (samples a prompt)", "pass@k", showlegend=True)
    layout["xaxis"] |= {"type": "log", "tickvals": sorted(ticks)}
    layout["yaxis"] |= {"range": [0, 1.03]}
    return [Chart("pass@k against k", traces, layout)] if traces else []


def coverage_chart(arms: Sequence[Drawn]) -> list[Chart]:
    """Coverage against accuracy, which is the trade that exploring makes; no chart without coverage."""
    keys = sorted(key for drawn in arms for key in drawn.arm.metrics() if key.startswith("coverage_at_"))
    if not keys:
        return []
    traces = []
    for drawn in arms:
        accuracy, coverage = drawn.arm.mean("pass_at_1"), drawn.arm.mean(keys[0])
        if accuracy and coverage:
            bars = {"error_x": _error_bars([accuracy], drawn.color), "error_y": _error_bars([coverage], drawn.color)}
            traces.append({**_marked(drawn, 12), "x": [accuracy.mean], "y": [coverage.mean], "mode": "markers", **bars})
    layout = _axes("accuracy (pass@1)", metric_label(keys[0]), showlegend=True, hovermode="closest")
    for axis in ("xaxis", "yaxis"):
        layout[axis] |= {"rangemode": "tozero"}
    return [Chart("Coverage against accuracy", traces, layout)]


def _label(text: str) -> str:
    """plotly reads a few HTML tags in its labels, links among them."""
    return html.escape(text, quote=False)


def _axes(x: str, y: str = "", **layout: Any) -> dict[str, Any]:
    return {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": _label(y)}}, **layout}


def _curve_axes(traces: list[Trace]) -> dict[str, Any]:
    """Left to itself, plotly shows a constant such as β = 0.04 on an axis from -1 to 1."""
    layout = _axes("step")
    values = {value for trace in traces for value in trace["y"]}
    if len(values) == 1 and min(values) > 0:
        layout["yaxis"]["range"] = [0, 2 * min(values)]
    return layout


def _marked(drawn: Drawn, size: int = 7) -> Trace:
    marker = {"color": drawn.color, "size": size, "symbol": "circle-open" if drawn.faded else "circle"}
    return {"name": _label(drawn.arm.name), "marker": marker}


def _error_bars(points: list[Estimate], color: str) -> dict[str, Any]:
    ends = [(point.mean, *(point.interval or (point.mean, point.mean))) for point in points]
    return {
        "array": [high - mean for mean, _, high in ends],
        "arrayminus": [mean - low for mean, low, _ in ends],
        "color": f"{color}66",
        "thickness": 1.2,
        "width": 3,
    }


def _curve(run: Run, key: str, color: str, smooth: bool, raw_too: bool) -> list[Trace]:
    """A metric as a moving average, over a faint line that keeps every spike."""
    steps, values = (np.array(part, dtype=float) for part in run.series(key))
    if not len(steps):
        return []
    line = {"name": _label(run.name), "mode": "lines", "line": {"color": color, "width": 2}}
    extremes = _extremes(values)
    raw = _points(steps[extremes], values[extremes])
    if len(steps) < SMOOTH_FROM:
        return [{**line, **raw, "mode": "lines+markers", "marker": {"size": 5}}]
    if not smooth:
        return [line | raw]
    kept = np.unique(np.linspace(0, len(steps) - 1, MAX_POINTS).round().astype(int))
    average = line | _points(steps[kept], _moving_average(values)[kept])
    faint = {"mode": "lines", "line": {"color": color, "width": 1}, "opacity": 0.25, "hoverinfo": "skip", **raw}
    return [faint, average] if raw_too else [average]


def _extremes(values: NDArray[np.float64]) -> list[int]:
    """The indices of both ends, and of the lowest and highest value of each stretch."""
    if len(values) <= MAX_POINTS:
        return list(range(len(values)))
    stretches = np.array_split(np.arange(len(values)), MAX_POINTS // 2)
    chosen = {int(stretch[pick(values[stretch])]) for stretch in stretches for pick in (np.argmin, np.argmax)}
    return sorted(chosen | {0, len(values) - 1})


def _moving_average(values: NDArray[np.float64]) -> NDArray[np.float64]:
    window = np.ones(2 * int(math.sqrt(len(values)) / 2.5) + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _points(steps: NDArray[np.float64], values: NDArray[np.float64]) -> Trace:
    return {"x": [int(step) for step in steps], "y": [float(f"{value:.5g}") for value in values]}
