"""ModeBench's rows as published, for a run whose reward is `modebench`."""

from typing import Any

from maxent_grpo.data.columns import as_text
from maxent_grpo.data.source import Source
from maxent_grpo.data.table import Table
from maxent_grpo.errors import UserError
from maxent_grpo.tasks import modebench

_COLUMNS = ("problem", "answer", "modebench_task")


def is_modebench(table: Table) -> bool:
    return "modebench_task" in table.columns


def add_benchmark_prompts(table: Table, source: Source, difficulty: int, chats: bool) -> None:
    """Give each row its level, its number of modes, and the benchmark's prompt unless the recipe has its own wording.

    The published rows do not say their level. Without a column `modebench_level`, it is `difficulty`.
    """
    if missing := [column for column in _COLUMNS if column not in table.columns]:
        raise UserError(f"{source.key}: {table.name} lacks {', '.join(missing)}, which the reward modebench reads.")
    given = table.values("modebench_level") if "modebench_level" in table.columns else [None] * len(table)
    levels = [level or difficulty for level in given]
    prompts: list[Any] = []
    rows = zip(*map(table.values, _COLUMNS), levels, strict=True)
    for row, (problem, answer, domain, level) in enumerate(rows, start=1):
        try:
            system, user = modebench.messages(as_text(problem), as_text(domain), answer, level)
        except ValueError as error:
            raise UserError(f"{table.name}, row {row}: ModeBench refuses it at level {level} ({error}).") from None
        if source.system_prompt is not None:
            prompts.append(user["content"])
        else:
            prompts.append([system, user] if chats else f"{system['content']}\n\n{user['content']}")
    table.put("problem", prompts)
    table.put("modebench_level", levels)
    if not all(given):
        table.notes.append(f"{table.name}: its rows count as ModeBench's level {difficulty} (task_difficulty).")
    if source.system_prompt is not None:
        table.notes.append(f"{table.name}: system_prompt takes the place of ModeBench's own.")
    if "answer_mode_count" in table.columns and "num_valid_answers" not in table.columns:
        table.put("num_valid_answers", table.values("answer_mode_count"))
