"""The charts of evaluations, as plotly traces and layouts. Each point's `customdata` is what its tooltip says."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from maxent_grpo.metrics.names import headline_metrics, metric_label, pass_at_ks
from maxent_grpo.report.formats import figure, format_interval
from maxent_grpo.report.intervals import Estimate
from maxent_grpo.report.scores import Arm
from maxent_grpo.report.temperature import curve_metrics

Trace = dict[str, Any]

# Told apart with the common colour-vision deficiencies, for the first six at least.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#7a8b00", "#222222")
UNTRAINED_COLOR = "#8a94a3"
SHARE_RANGE = [-0.03, 1.03]
_MOST_LABELLED_CURVES = 3  # with more, the temperatures beside the points would cover each other


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Trace]
    layout: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Drawn:
    """An arm, how it is drawn, and its evaluations by temperature."""

    arm: Arm
    color: str
    faded: bool = False
    curve: Mapping[float, Arm] = field(default_factory=dict)


def color_of(index: int) -> str:
    return COLORS[index % len(COLORS)]


def axes(x: str, y: str = "", **layout: Any) -> dict[str, Any]:
    return {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}}, **layout}


def named(name: str) -> Trace:
    """plotly reads a few HTML tags in its labels, links among them. The tooltip takes the plain name from `meta`."""
    return {"name": html.escape(name, quote=False), "meta": [name]}


def pass_at_k_chart(arms: Sequence[Drawn]) -> list[Chart]:
    """pass@k against k; no chart if nothing was sampled."""
    traces, ticks = [], set[int]()
    for drawn in arms:
        points = {k: mean for k in pass_at_ks(drawn.arm.metrics) if (mean := drawn.arm.mean(f"pass_at_{k}"))}
        if points:
            ticks |= points.keys()
            values = {"x": list(points), "y": [point.mean for point in points.values()]}
            tips = [_with_interval(point) for point in points.values()]
            bars = _error_bars(list(points.values()), drawn.color)
            traces.append({**_marked(drawn), **values, "mode": "lines+markers", "customdata": tips, "error_y": bars})
    layout = axes("k (samples a prompt)", "pass@k", showlegend=True)
    layout["xaxis"] |= {"type": "log", "tickvals": sorted(ticks)}
    layout["yaxis"] |= {"range": SHARE_RANGE}
    return [Chart("pass@k against k", traces, layout)] if traces else []


def trade_off_charts(arms: Sequence[Drawn]) -> list[Chart]:
    """What exploring trades against accuracy: coverage or else PCMD, and pass@k where there are temperatures."""
    metrics = set[str]().union(*(drawn.arm.metrics for drawn in arms))
    keys = curve_metrics(metrics) if any(len(drawn.curve) > 1 for drawn in arms) else []
    variety = [key for key in headline_metrics(metrics) if key.startswith(("coverage", "pcmd"))][:1]
    return [chart for key in dict.fromkeys(keys + variety) if (chart := _trade_off(arms, key))]


def _trade_off(arms: Sequence[Drawn], metric: str) -> Chart | None:
    label, traces = metric_label(metric), []
    for drawn in arms:
        by_temperature = drawn.curve.items() if len(drawn.curve) > 1 else [(0.0, drawn.arm)]
        points = [(t, x, y) for t, arm in by_temperature if (x := arm.mean("pass_at_1")) and (y := arm.mean(metric))]
        if not points:
            continue
        temperatures, xs, ys = map(list, zip(*points, strict=True))
        main = drawn.arm.conditions.sampling.get("temperature")
        trace: Trace = _marked(drawn) | {
            "x": [x.mean for x in xs],
            "y": [y.mean for y in ys],
            "error_x": _error_bars(xs, drawn.color),
            "error_y": _error_bars(ys, drawn.color),
            "mode": "lines+markers" if len(points) > 1 else "markers",
            "customdata": [
                f"{f'T = {t:g}, ' if t else ''}pass@1 {_with_interval(x)}, {label} {_with_interval(y)}"
                for t, x, y in points
            ],
        }
        trace["marker"]["size"] = [12 if t in (0.0, main) else 7 for t in temperatures]
        if len(points) > 1 and len(arms) <= _MOST_LABELLED_CURVES:
            trace |= {"mode": "lines+markers+text", "text": [f"{t:g}" for t in temperatures], "cliponaxis": False}
            trace |= {"textposition": "bottom left" if drawn.faded else "top right", "textfont": {"color": drawn.color}}
        traces.append(trace)
    if not any(y for trace in traces for y in trace["y"]):
        return None
    has_curves = any(len(trace["x"]) > 1 for trace in traces)
    layout = axes("accuracy (pass@1)", label, showlegend=True, hovermode="closest")
    for axis in ("xaxis", "yaxis"):
        layout[axis] |= {"rangemode": "normal" if has_curves else "tozero"}
    title = f"{'Coverage' if metric.startswith('coverage') else label} against accuracy"
    return Chart(f"{title}, by temperature" if has_curves else title, traces, layout)


def _marked(drawn: Drawn) -> Trace:
    marker = {"color": drawn.color, "size": 7, "opacity": 1, "symbol": "circle-open" if drawn.faded else "circle"}
    line = {"color": drawn.color, "dash": "dot" if drawn.faded else "solid"}
    return {**named(drawn.arm.name), "marker": marker, "line": line}


def _with_interval(point: Estimate) -> str:
    return f"{figure(point.mean)} {format_interval(point) if point.interval else ''}".strip()


def _error_bars(points: list[Estimate], color: str) -> dict[str, Any]:
    ends = [(point.mean, *(point.interval or (point.mean, point.mean))) for point in points]
    return {
        "array": [high - mean for mean, _, high in ends],
        "arrayminus": [mean - low for mean, low, _ in ends],
        "color": f"{color}55",
        "thickness": 1.2,
        "width": 3,
    }
