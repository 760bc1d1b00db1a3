"""Renders the report: one HTML file that holds its data, its style and plotly, and loads nothing."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from maxent_grpo.errors import UserError
from maxent_grpo.metrics.health import HealthMonitor
from maxent_grpo.redaction import without_secrets
from maxent_grpo.report.charts import Chart, evaluation_curves, training_charts
from maxent_grpo.report.groups import BUDGET_BYTES, browsable_groups
from maxent_grpo.report.verdict import Row, Verdict, format_interval
from maxent_grpo.runs.reading import Run

# Where a run writes says nothing of how it trained.
_PLACES = ("output_dir", "run_name", "logging_dir", "resume_from_checkpoint")


@dataclass(frozen=True)
class Entrant:
    """What has one colour and one column of options: a run, or a recipe with a run for each seed."""

    name: str
    color: str
    runs: Sequence[Run]


@dataclass(frozen=True)
class Page:
    title: str
    entrants: Sequence[Entrant]
    verdicts: Sequence[Verdict]
    evaluation_charts: Sequence[Chart]
    caveat: str
    per_run: Sequence[tuple[str, Verdict]] = ()  # each entrant against its own start, when there are several


def write_page(page: Page, output: Path) -> Path:
    runs = [(run, entrant.color) for entrant in page.entrants for run in entrant.runs]
    sections = {"Evaluation over training": evaluation_curves(runs), **training_charts(runs)}
    charts = [*page.evaluation_charts, *(chart for section in sections.values() for chart in section)]
    browsers = [{"name": run.name, "batches": browsable_groups(run, BUDGET_BYTES // len(runs))} for run, _ in runs]
    browsers = [browser for browser in browsers if browser["batches"]]
    text = (
        _environment()
        .get_template("report.html.jinja")
        .render(
            page=page,
            sections={title: section for title, section in sections.items() if section},
            warnings=[(run.name, step, message) for run, _ in runs for step, message in _warnings(run)],
            several=len(runs) > 1,
            options=_options(page.entrants),
            data={"charts": [asdict(chart) for chart in charts], "runs": browsers},
            plotly=get_plotlyjs(),
        )
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"The report cannot be written to {output}: {error.strerror}. Give another --output.") from None
    return output


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"interval": format_interval, "progress": _progress, "bar": _bar}
    return environment


def _warnings(run: Run) -> list[tuple[int, str]]:
    monitor = HealthMonitor()
    return [(step, message) for step, line in run.metrics.items() for message in monitor.observe(line)]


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
    run = entrant.runs[0]
    if len(entrant.runs) > 1:
        return f"{len(entrant.runs)} seeds of {run.last_step:,} steps"
    if run.finished or "status" not in run.state:
        return f"{run.last_step:,} steps"
    planned = f" of {run.state['max_steps']:,}" if run.state.get("max_steps") else ""
    return f"unfinished ({run.state['status']}), at step {run.last_step:,}{planned}"


def _bar(row: Row) -> dict[str, float] | None:
    """Where a difference and its interval lie, in percent of a strip with zero in the middle. Rows have own scales."""
    if row.difference is None or row.difference.interval is None:
        return None
    low, high = row.difference.interval
    scale = 46 / max(abs(low), abs(high), 1e-9)
    return {"low": 50 + low * scale, "mean": 50 + row.difference.mean * scale, "high": 50 + high * scale}
