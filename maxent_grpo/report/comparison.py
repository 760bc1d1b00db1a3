"""Recipes that were trained over the same seeds, compared with the first: as text and as a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from maxent_grpo.errors import UserError
from maxent_grpo.report.findings import Findings
from maxent_grpo.report.folders import COMPARISON_FILE
from maxent_grpo.report.report import write_findings
from maxent_grpo.report.tables import document, markdown
from maxent_grpo.runs.reading import Run


class Comparison:
    """The last evaluations of each recipe's runs, paired by seed. Runs that did not finish are left out and named."""

    def __init__(self, runs: Mapping[str, Sequence[Run]]) -> None:
        self._findings = Findings(runs)
        if not self._findings.evaluated:
            first = next((run.path for own in runs.values() for run in own), "The comparison")
            raise UserError(f"{first} holds no evaluation to compare. Delete that folder to train it again.")

    def text(self) -> str:
        """Markdown: the means, then each paired difference with its interval."""
        return markdown(document(self._findings, with_intervals=False))

    def write(self, folder: Path) -> Path:
        """Write `report.html`, whose path is returned, and the same figures as `comparison.json`."""
        write_findings(self._findings, folder / COMPARISON_FILE)
        return write_findings(self._findings, folder / "report.html")
