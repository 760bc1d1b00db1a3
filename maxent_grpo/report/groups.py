"""Chooses the groups of completions that a report shows, within a budget of bytes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from maxent_grpo.runs.reading import Run, is_number, read_json

Group = dict[str, Any]

BUDGET_BYTES = 5_000_000  # for the whole page
MAX_TABLES = 100  # of one run
MAX_GROUPS = 64  # of one table
MAX_CHARACTERS = 3000  # of one prompt or completion
_NUMBERS = {
    "reward_total": "reward",
    "advantage": "advantage",
    "q_mass": "q",
    "update_weight_raw": "weight",
    "update_mass_proxy": "share",
}


class _Source(NamedTuple):
    step: int
    kind: str
    path: Path
    read: Callable[[dict[str, Any]], list[Group]]


def browsable_groups(run: Run, budget: int) -> list[dict[str, Any]]:
    """The first and last evaluation and evenly spaced rollout tables, each as `{step, kind, total, groups}`.

    Only the chosen files are opened. Each gets an equal share of the budget, but its first group may exceed that.
    """
    tables = _spread(run.step_files("rich_completions"), MAX_TABLES)
    sources = [
        *(_Source(step, "evaluation", path, _evaluated) for step, path in _spread(run.step_files("evaluations"), 2)),
        *(_Source(step, "training", path, _trained) for step, path in tables),
    ]
    batches = []
    for position, source in enumerate(sources):
        groups = source.read(read_json(source.path))
        share, spent, kept = budget // (len(sources) - position), 0, list[Group]()
        for group in groups[:MAX_GROUPS]:
            size = _size(group)
            if spent + size > (share if kept else budget):
                break
            kept.append(group)
            spent += size
        budget -= spent
        if kept:
            batches.append({"step": source.step, "kind": source.kind, "total": len(groups), "groups": kept})
    return sorted(batches, key=lambda batch: (batch["step"], batch["kind"] == "evaluation"))


def _spread(files: list[tuple[int, Path]], count: int) -> list[tuple[int, Path]]:
    """Evenly spaced files, both ends first and then ever finer, so that a budget that runs out leaves no long gap."""
    if len(files) > count:
        files = [files[round(index * (len(files) - 1) / (count - 1))] for index in range(count)]
    inner = sorted(range(1, len(files) - 1), key=lambda index: -(index & -index))
    return [*files[1:][-1:], *files[:1], *(files[index] for index in inner)]


def _size(group: Group) -> int:
    """Bytes in the page, where each character that means something in HTML is a six-byte escape."""
    text = json.dumps(group)
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def _trained(table: dict[str, Any]) -> list[Group]:
    groups: dict[Any, Group] = {}
    for values in table.get("data", []):
        row = dict(zip(table["columns"], values, strict=False))
        group = groups.setdefault(row["prompt_index"], {"prompt": _shown(row["prompt"]), "rows": []})
        numbers = {name: _rounded(row.get(column)) for column, name in _NUMBERS.items()}
        group["rows"].append({"text": _shown(row["completion"]), **numbers})
    return list(groups.values())


def _evaluated(evaluation: dict[str, Any]) -> list[Group]:
    return [
        {
            "prompt": _shown(entry["prompt"]),
            "rows": [
                {"text": _shown(row["text"]), "reward": _rounded(row["reward"]), "success": row["success"]}
                for row in entry["completions"]
            ],
        }
        for entry in evaluation.get("prompts", [])
        if entry.get("completions")
    ]


def _rounded(value: Any) -> float | None:
    return float(f"{value:.4g}") if is_number(value) else None


def _shown(content: Any) -> str:
    """A text less its middle if it is long: the question is at one end and the answer at the other."""
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
