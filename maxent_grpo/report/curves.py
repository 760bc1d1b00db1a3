"""The charts of logged metrics over the steps of training."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maxent_grpo.metrics.names import headline_metrics, is_share, metric_label
from maxent_grpo.report.charts import SHARE_RANGE, Chart, Trace, axes, named
from maxent_grpo.report.formats import rounded
from maxent_grpo.runs.reading import Run

MAX_POINTS = 400  # of one curve
SMOOTH_FROM = 20  # points; a shorter curve is drawn as it is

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
        "modes/distinct": "Modes among the successes",
        "modes/pcmd": "PCMD: two successes differ",
        "completions/diversity/distinct_1": "Distinct tokens",
        "completions/diversity/distinct_2": "Distinct token pairs",
        "completions/diversity/jaccard": "Jaccard distance",
        "seed_grpo/semantic_entropy_mean": "Semantic entropy",
    },
    "Replay": {
        "replay/prompts": "Prompts in the store",
        "replay/modes": "Modes in the store",
        "replay/logp": "Log-probability of what was replayed",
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
# Set or counted, not measured: never smoothed, and 0 is off.
_EXACT = ("beta", "tau", "maxent/alpha", "maxent/skipped_steps", "replay/prompts", "replay/modes")
_SHARES = ("frac_", "completions/clipped_ratio", "modes/pcmd", "completions/diversity/", "maxent/listwise_active")


def training_charts(runs: Sequence[tuple[Run, str]]) -> dict[str, list[Chart]]:
    """The curves of runs, each given with its colour, by section. A metric that no run logged has no chart."""
    sections: dict[str, list[Chart]] = {}
    logged = sorted({key for run, _ in runs for line in run.metrics.values() for key in line})
    sources = {key: f"Reward on {match[1]}" for key in logged if (match := re.fullmatch("sources/(.+)/reward", key))}
    for section, titles in (_CURVES | {"Sources of the mixture": sources}).items():
        for key, title in titles.items():
            if key in _EXACT and not any(any(run.series(key)[1]) for run, _ in runs):
                continue
            if traces := [trace for run, color in runs for trace in _curve(run, key, color, key not in _EXACT)]:
                sections.setdefault(section, []).append(_chart(title, traces, key.startswith(_SHARES)))
    return sections


def evaluation_curves(runs: Sequence[tuple[Run, str]], benchmarks: Sequence[str], deciding: str | None) -> list[Chart]:
    """The evaluation metrics where there is more to them than a before and an after, and each benchmark's pass@1."""
    logged = {key.removeprefix("eval_") for run, _ in runs for line in run.metrics.values() for key in line}
    wanted = [(metric, f"eval_{metric}", metric_label(metric), 3) for metric in headline_metrics(logged, deciding)]
    rate = "pass_at_1" if "pass_at_1" in logged else "greedy/pass_at_1"
    wanted += [(rate, f"eval_{rate}_{name}", f"{metric_label(rate)} on {name}", 2) for name in benchmarks]
    return [
        _chart(title, [trace for run, color in runs for trace in _curve(run, key, color, False)], is_share(metric))
        for metric, key, title, fewest_points in wanted
        if any(len(run.series(key)[0]) >= fewest_points for run, _ in runs)
    ]


def _chart(title: str, traces: list[Trace], share: bool) -> Chart:
    """Left to itself, plotly shows a constant such as β = 0.04 on an axis from -1 to 1."""
    layout = axes("step")
    values = {value for trace in traces for value in trace["y"]}
    if share and (len(values) == 1 or max(values) - min(values) > 0.5):
        layout["yaxis"]["range"] = SHARE_RANGE
    elif len(values) == 1 and min(values) >= 0:
        layout["yaxis"]["range"] = [0, 2 * min(values)] if min(values) else SHARE_RANGE
    return Chart(title, traces, layout)


def _curve(run: Run, key: str, color: str, smooth: bool) -> list[Trace]:
    """A metric as a moving average, over a faint line of the logged values that keeps every spike."""
    steps, values = (np.array(part, dtype=float) for part in run.series(key))
    if not len(steps):
        return []
    kept = _extremes(values)
    logged = {"x": steps[kept].astype(int).tolist(), "y": list(map(rounded, values[kept].tolist()))}
    line = {**named(run.name), "mode": "lines", "line": {"color": color, "width": 2}, **logged}
    if len(steps) < SMOOTH_FROM:
        return [line | {"mode": "lines+markers", "marker": {"size": 5}}]
    if not smooth:
        return [line]
    faint = {"mode": "lines", "line": {"color": color, "width": 1}, "opacity": 0.25, "hoverinfo": "skip", **logged}
    average = list(map(rounded, _moving_average(values)[kept].tolist()))
    return [faint, line | {"y": average, "customdata": logged["y"]}]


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
