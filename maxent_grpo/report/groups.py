"""Chooses the groups of completions that a report shows, within a budget of bytes."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from maxent_grpo.report.formats import rounded
from maxent_grpo.report.prompts import user_turn
from maxent_grpo.runs.evaluations import SavedEvaluation
from maxent_grpo.runs.reading import Run, is_number, read_json

Group = dict[str, Any]

BUDGET_BYTES = 5_000_000  # for the whole page
MAX_TABLES = 100  # of one run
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
    read: Callable[[], Iterable[Group]]


def browsable_groups(run: Run, evaluations: Sequence[SavedEvaluation], budget: int) -> list[dict[str, Any]]:
    """These evaluations and evenly spaced rollout tables, each as `{step, kind, file, total, groups}`.

    Only the chosen files are opened. The evaluations may take half of the budget, and the tables share the rest.
    """
    tables = _spread(run.step_files("rich_completions"), MAX_TABLES)
    evaluated = [_Source(each.step, "evaluation", each.path, partial(_evaluated, each, run)) for each in evaluations]
    trained = [_Source(step, "training", path, partial(_trained, path, run)) for step, path in tables]
    batches = _batches(run, evaluated, budget // 2 if trained else budget)
    batches += _batches(run, trained, budget - sum(_size(batch) for batch in batches))
    return sorted(batches, key=lambda batch: (batch["step"], batch["kind"] == "evaluation"))


def shown_prompt(prompt: Any, run: Run) -> dict[str, str]:
    """The user's turn as `prompt`, and the whole text as `whole` if there is more to it."""
    whole = _as_text(prompt)
    turn = user_turn(whole, run.options.get("system_prompt"))
    return {"prompt": shortened(turn)} | ({} if turn == whole else {"whole": shortened(whole)})


def shortened(text: str, limit: int = MAX_CHARACTERS) -> str:
    """A text less its middle if it is long: the question is at one end and the answer at the other."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def taking_turns(by_benchmark: Iterable[list[Group]]) -> list[Group]:
    """One of each benchmark, then another of each, so that a list that is cut short has some of all."""
    return [group for group in chain.from_iterable(zip_longest(*by_benchmark)) if group]


def _batches(run: Run, sources: list[_Source], budget: int) -> list[dict[str, Any]]:
    """Each source gets an equal share of what is left, but the first group of each benchmark may exceed that."""
    batches = []
    for position, source in enumerate(sources):
        share, total = budget // (len(sources) - position), 0
        by_benchmark: dict[str | None, list[Group]] = defaultdict(list)
        held: dict[str | None, int] = defaultdict(int)
        for group in source.read():
            total += 1
            if held[benchmark := group.get("benchmark")] <= share:  # more could never be shown
                by_benchmark[benchmark].append(group)
                held[benchmark] += _size(group)
        spent, kept = 0, list[Group]()
        for group in taking_turns(by_benchmark.values()):
            if spent + (size := _size(group)) > (share if len(kept) >= len(by_benchmark) else budget):
                break
            kept.append(group)
            spent += size
        budget -= spent
        if kept:
            file = Path(os.path.relpath(source.path, run.path)).as_posix()
            batches.append({"step": source.step, "kind": source.kind, "file": file, "total": total, "groups": kept})
    return batches


def _spread(files: list[tuple[int, Path]], count: int) -> list[tuple[int, Path]]:
    """Evenly spaced files, both ends first and then ever finer, so that a budget that runs out leaves no long gap."""
    if len(files) > count:
        files = [files[round(index * (len(files) - 1) / (count - 1))] for index in range(count)]
    inner = sorted(range(1, len(files) - 1), key=lambda index: -(index & -index))
    return [*files[1:][-1:], *files[:1], *(files[index] for index in inner)]


def _size(content: dict[str, Any]) -> int:
    """Bytes in the page, where each character that means something in HTML is a six-byte escape."""
    text = json.dumps(content)
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def _trained(path: Path, run: Run) -> Iterable[Group]:
    table, groups = read_json(path), dict[Any, Group]()
    for values in table.get("data", []):
        row = dict(zip(table["columns"], values, strict=False))
        if row["prompt_index"] not in groups:
            groups[row["prompt_index"]] = {**shown_prompt(row["prompt"], run), "rows": []}
        numbers = {name: _rounded(row.get(column)) for column, name in _NUMBERS.items()}
        groups[row["prompt_index"]]["rows"].append(_row(row["completion"], row.get("mode"), numbers))
    return groups.values()


def _evaluated(saved: SavedEvaluation, run: Run) -> Iterator[Group]:
    for entry in saved.entries():
        rows = [
            _row(row["text"], row.get("mode"), {"reward": _rounded(row["reward"]), "success": row["success"]})
            for row in entry.get("completions", ())
        ]
        if rows:
            yield {**shown_prompt(entry["prompt"], run), "benchmark": entry["benchmark"], "rows": rows}


def _row(text: Any, mode: Any, figures: dict[str, Any]) -> dict[str, Any]:
    cells = {"text": shortened(_as_text(text)), "mode": None if mode is None else str(mode), **figures}
    return {name: value for name, value in cells.items() if value is not None}


def _rounded(value: Any) -> float | None:
    return rounded(value) if is_number(value) else None


def _as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
