"""The report of one run, or of several side by side, in the form that its file's ending asks for."""

from collections.abc import Callable, Sequence
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.report.exports import as_csv, as_json
from maxent_grpo.report.findings import Findings
from maxent_grpo.report.folders import load_entrants
from maxent_grpo.report.page import as_html
from maxent_grpo.report.tables import document, latex, markdown

# Each is given the findings and the folder that the file goes to.
_FORMS: dict[str, Callable[[Findings, Path], str]] = {
    ".json": as_json,
    ".csv": lambda findings, _: as_csv(findings),
    ".md": lambda findings, _: markdown(document(findings, with_intervals=True)) + "\n",
    ".tex": lambda findings, _: latex(document(findings, with_intervals=True)) + "\n",
}
_RUN_FILES = ("run.json", "recipe.yaml", "metrics.jsonl")


def write_report(run_dirs: Sequence[Path], output: Path | None = None, metric: str | None = None) -> Path:
    """Write the report and return its path: `output`, or `report.html` in the first folder.

    Args:
        run_dirs: runs, which need not be finished, or comparisons. Each further run is compared with the first.
        output: a self-contained HTML page, unless it ends in .json, .csv, .md or .tex.
        metric: decides the verdict in place of the runs' `verdict_metric`.
    """
    paths = [Path(run_dir) for run_dir in run_dirs]
    findings = Findings(load_entrants(paths), metric)
    output = Path(output or paths[0] / "report.html")
    read = {(run.path / name).resolve() for each in findings.entrants for run in each.runs for name in _RUN_FILES}
    if output.resolve() in read:
        raise UserError(f"The report would replace {output}, from which it is made. Give another --output.")
    return write_findings(findings, output)


def write_findings(findings: Findings, output: Path) -> Path:
    form = _FORMS.get(output.suffix.lower())
    text = form(findings, output.parent) if form else as_html(findings)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise UserError(f"The report cannot be written to {output}: {error.strerror}. Give another --output.") from None
    return output
