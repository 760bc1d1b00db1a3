"""Renders the report: one HTML file that holds its data, its style and plotly, and loads nothing."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from maxent_grpo.metrics.names import metric_label
from maxent_grpo.redaction import without_secrets
from maxent_grpo.report.charts import UNTRAINED_COLOR, Drawn, color_of, pass_at_k_chart, trade_off_charts
from maxent_grpo.report.curves import evaluation_curves, training_charts
from maxent_grpo.report.entrants import Entrant
from maxent_grpo.report.findings import Findings
from maxent_grpo.report.formats import figure, format_difference, format_interval
from maxent_grpo.report.groups import BUDGET_BYTES, browsable_groups
from maxent_grpo.report.modes import MAX_PROMPTS, modes_view
from maxent_grpo.report.rows import Row
from maxent_grpo.report.tables import by_seed, level_of, overview

# Where a run writes says nothing of how it trained.
_PLACES = ("output_dir", "run_name", "logging_dir", "resume_from_checkpoint")
_FEWEST_PROMPTS_WITH_MODES = 12  # of one run, however many share the page


def as_html(findings: Findings) -> str:
    colors = {entrant.name: color_of(index) for index, entrant in enumerate(findings.entrants)}
    runs = [(run, colors[entrant.name]) for entrant in findings.entrants for run in entrant.runs]
    drawn = _drawn(findings, colors)
    benchmarks = sorted(set[str]().union(*(each.arm.benchmarks for each in drawn)))
    evaluation_charts = pass_at_k_chart(drawn) + trade_off_charts(drawn)
    sections = {
        "Evaluation over training": evaluation_curves(runs, benchmarks if len(benchmarks) > 1 else [], findings.metric),
        **training_charts(runs),
    }
    charts = [*evaluation_charts, *(chart for section in sections.values() for chart in section)]
    histories = [history for entrant in findings.entrants for history in entrant.histories]
    views = (modes_view(each, max(_FEWEST_PROMPTS_WITH_MODES, MAX_PROMPTS // len(histories))) for each in histories)
    data = {
        "charts": [asdict(chart) for chart in charts],
        "runs": _browsers(findings.entrants, BUDGET_BYTES // len(runs)),
        "modes": list(filter(None, views)),
    }
    return (
        _environment()
        .get_template("report.html.jinja")
        .render(
            findings=findings,
            colors=colors,
            evaluation_charts=evaluation_charts,
            sections={title: section for title, section in sections.items() if section},
            overview=overview(findings),
            by_seed=by_seed(findings),
            several=len(runs) > 1,
            options=_options(findings.entrants),
            data=data,
            plotly=get_plotlyjs(),
        )
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "difference": format_difference, "interval": format_interval}
    environment.filters |= {"level": level_of, "label": metric_label, "progress": _progress, "bar": _bar}
    return environment


def _drawn(findings: Findings, colors: dict[str, str]) -> list[Drawn]:
    """Every entrant before and after. A start that all share is grey."""
    shared = len(findings.starts) == 1
    drawn = [
        Drawn(start, UNTRAINED_COLOR if shared else colors[entrant.name], faded=True, curve=entrant.start_curve)
        for start, entrant in findings.starts
    ]
    for end, entrant in findings.ends:
        is_held = entrant.holds(end)
        drawn.append(Drawn(end, colors[entrant.name], faded=not is_held, curve=entrant.end_curve if is_held else {}))
    return drawn


def _browsers(entrants: Sequence[Entrant], budget: int) -> list[dict[str, Any]]:
    browsers = []
    for entrant in entrants:
        judged = {each.run.path: (each.start, each.end, each.last) for each in entrant.histories}
        for run in entrant.runs:
            files = {scores.step: scores.saved for scores in judged.get(run.path, ()) if scores and scores.saved}
            if batches := browsable_groups(run, list(files.values()), budget):
                browsers.append({"name": run.name, "batches": batches})
    return browsers


def _options(entrants: Sequence[Entrant]) -> dict[str, list[str]]:
    """Every option of one entrant, or those in which several differ."""
    recipes = [without_secrets(entrant.runs[0].options) for entrant in entrants]
    keys = sorted({str(key) for recipe in recipes for key in recipe}.difference(_PLACES))
    rows = {key: [_option_text(recipe, key) for recipe in recipes] for key in keys}
    return {key: texts for key, texts in rows.items() if len(entrants) == 1 or len(set(texts)) > 1}


def _option_text(recipe: dict[str, Any], key: str) -> str:
    if key not in recipe:
        return "(not recorded)"
    return recipe[key] if isinstance(recipe[key], str) else json.dumps(recipe[key], ensure_ascii=False, default=str)


def _progress(entrant: Entrant) -> str:
    states = [standing.progress for _, standing in entrant.standings]
    if entrant.model:
        return "evaluation only"
    if len(states) > 1 and len(set(states)) == 1 and entrant.runs[0].finished:
        return f"{len(states)} seeds of {states[0]}"
    return "; ".join(states)


def _bar(row: Row) -> dict[str, float] | None:
    """Where a difference and its interval lie, in percent of a strip with zero in the middle. Rows have own scales."""
    if row.difference is None or row.difference.interval is None:
        return None
    low, high = row.difference.interval
    scale = 46 / max(abs(low), abs(high), 1e-9)
    return {"low": 50 + low * scale, "mean": 50 + row.difference.mean * scale, "high": 50 + high * scale}
