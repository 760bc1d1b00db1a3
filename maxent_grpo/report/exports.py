"""The report as data: JSON for programs, and CSV for spreadsheets and plots."""

import csv
import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from maxent_grpo.metrics.names import all_metrics, metric_label
from maxent_grpo.report.entrants import Entrant
from maxent_grpo.report.findings import Findings
from maxent_grpo.report.scores import read_scores
from maxent_grpo.report.verdict import Verdict
from maxent_grpo.runs.evaluations import saved_evaluations
from maxent_grpo.runs.reading import Run
from maxent_grpo.runs.writing import FORMAT_VERSION

_COLUMNS = ("run", "seed", "step", "benchmark", "metric", "value")
_OPENS_A_FORMULA = ("=", "+", "-", "@")


def as_json(findings: Findings, folder: Path) -> str:
    """The verdicts with all their figures. The runs' folders are given relative to `folder`."""
    verdicts = findings.verdicts
    summary = {"outcome": findings.outcome, "headline": " ".join(verdict.headline for verdict in verdicts)}
    content = {
        "format_version": FORMAT_VERSION,
        "verdict": asdict(verdicts[0]) if len(verdicts) == 1 else summary,
        "arms": [_arm(findings, entrant, folder) for entrant in findings.entrants],
        "against_first": [asdict(verdict) for verdict in findings.rivals.values()],
        "against_untrained": [asdict(verdict) for verdict in findings.own.values() if verdict.baseline],
        "last_step_against_untrained": [asdict(verdict) for verdict in findings.last_steps.values()],
        "warnings": [{"run": run, "step": step, "message": message} for run, step, message in findings.warnings],
        "caveats": findings.caveats,
    }
    return json.dumps(content, indent=1, allow_nan=False)


def as_csv(findings: Findings) -> str:
    """A row for each metric of each saved evaluation: over all prompts, with no benchmark, and on each benchmark."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for entrant in findings.entrants:
        misfiled = {history.run.path: history.misfiled for history in entrant.histories}
        for run in entrant.runs:
            writer.writerows(
                (_as_text(entrant.name), run.options.get("seed"), step, _as_text(benchmark), metric, value)
                for step, benchmark, metric, value in _means(run)
                if step != misfiled.get(run.path)
            )
    return text.getvalue()


def _arm(findings: Findings, entrant: Entrant, folder: Path) -> dict[str, Any]:
    evaluated_in = {
        history.run.path: history.end.saved.path.parents[1] for history in entrant.histories if history.end.saved
    }
    runs = [
        {
            "folder": _relative(run.path, folder),
            "evaluated_in": _relative(evaluated_in.get(run.path, run.path), folder),
            "seed": run.options.get("seed"),
            "verdict_metric": run.options.get("verdict_metric"),
            "progress": standing.progress,
        }
        for run, standing in entrant.standings
    ]
    outcomes = {"against_first": findings.rivals.get(entrant.name), "against_untrained": findings.own[entrant.name]}
    return {"name": entrant.name, "runs": runs} | {key: _outcome(verdict) for key, verdict in outcomes.items()}


def _outcome(verdict: Verdict | None) -> str | None:
    return verdict.outcome if verdict else None


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def _means(run: Run) -> Iterator[tuple[int, str, str, float]]:
    for saved in saved_evaluations(run):
        prompts = scores.prompts if (scores := read_scores(run, saved)) else {}
        suffix = "" if saved.is_main else f" (T={saved.temperature:g})"
        for benchmark in ["", *sorted({prompt.benchmark for prompt in prompts if prompt.benchmark})]:
            rows = [row for prompt, row in prompts.items() if benchmark in ("", prompt.benchmark)]
            for metric in all_metrics(set[str]().union(*rows)):
                value = fmean([row[metric] for row in rows if metric in row])
                yield saved.step, benchmark, metric_label(metric) + suffix, value


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{name}" if name.lstrip().startswith(_OPENS_A_FORMULA) or name[:1] in ("\t", "\r") else name
