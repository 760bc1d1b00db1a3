"""Write the files of a run folder that describe the run. All JSON is strict: a non-finite number becomes null."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from maxent_grpo.runs.tables import COLUMNS

FORMAT_VERSION = 1


class RunFiles:
    """The main process's writer for one `output_dir`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._metrics = self.folder / "metrics.jsonl"

    def log(self, event: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_dumps(event) + "\n")

    def rewind(self, step: int, *, evaluates_again: bool, keep_lines: int | None = None) -> None:
        """Forget what was logged after `step`, from which training is about to go on.

        Args:
            evaluates_again: also forget the evaluation at `step` itself.
            keep_lines: keep only this many of the last lines, those of a run that is only now starting.
        """
        lines = self._metrics.read_text("utf-8", "replace").splitlines() if self._metrics.exists() else []
        if keep_lines is not None:
            lines = lines[len(lines) - keep_lines :]
        kept = [line for line in lines if _stands(line, step, evaluates_again)]
        _write(self._metrics, "".join(line + "\n" for line in kept))
        for path in [*self.folder.glob("evaluations/*.json"), *self.folder.glob("rich_completions/*.json")]:
            number = re.search(r"_step_(\d+)\.json$", path.name)
            if number and int(number[1]) > step:
                path.unlink()

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        _write(self.folder / "recipe.yaml", yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))

    def write_status(self, method: str, status: str, step: int, max_steps: int) -> None:
        fields = {"method": method, "status": status, "step": step, "max_steps": max_steps}
        _write(self.folder / "run.json", _dumps({"format_version": FORMAT_VERSION, **fields}))

    def write_evaluation(self, prefix: str, step: int, prompts: list[dict[str, Any]]) -> None:
        content = {"format_version": FORMAT_VERSION, "step": step, "prompts": prompts}
        _write(self.folder / "evaluations" / _step_file(prefix, step), _dumps(content))

    def write_table(self, key: str, step: int, rows: list[list[Any]]) -> None:
        _write(self.folder / "rich_completions" / _step_file(key, step), _dumps({"columns": COLUMNS, "data": rows}))


def _step_file(key: str, step: int) -> str:
    return re.sub(r"[^\w.-]", "_", key) + f"_step_{step:06d}.json"


def _stands(line: str, step: int, evaluates_again: bool) -> bool:
    try:
        event = json.loads(line)
    except json.JSONDecodeError:  # The process was killed while it wrote this line.
        return False
    repeated = evaluates_again and event["step"] == step and "eval_runtime" in event
    return event["step"] <= step and "train_runtime" not in event and not repeated


def _write(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _dumps(value: Any) -> str:
    return json.dumps(_strict(value), allow_nan=False, default=str)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
