"""From a table as it was read to the data set that the trainer gets."""

from collections import Counter
from typing import Any

from datasets import Dataset

from maxent_grpo.data.columns import as_gold, as_text, is_blank, matching
from maxent_grpo.data.prompts import ROLES, Prompt, PromptMaker, is_empty, parse_prompt
from maxent_grpo.data.source import Source
from maxent_grpo.data.table import MAX_ROW_CHARS, Table, row_too_large
from maxent_grpo.data.template import Template, needs_prompt
from maxent_grpo.errors import UserError

_BATCH_ROWS = 1_000
# Columns that the package itself reads, so their letter case must not matter.
_KNOWN_COLUMNS = ("prefill", "num_valid_answers", "benchmark", "benchmark_id", "eval_benchmark_id")
# TRL passes arguments of these names to every reward function.
_TRL_ARGUMENTS = ("prompts", "completions")


def prepare(table: Table, source: Source, maker: PromptMaker, *, need_answers: bool) -> Dataset:
    """The usable rows, with `prompt`, `answer` and all other columns. What was dropped goes into `table.notes`."""
    if not len(table):
        raise UserError(f"{source.key}: {table.name} has no rows. Check the file and {source.split_key}.")
    prompt_column = source.prompt.find(table, required=needs_prompt(maker.options.prompt_template, table))
    gold_column = source.gold.find(table, required=need_answers)
    _tidy_known_columns(table)
    golds = [as_gold(value) for value in table.values(gold_column)] if gold_column else None
    prompts = _prompts(table, maker, prompt_column, gold_column, golds if need_answers else None, source.limit)

    _set_aside(table, [*_TRL_ARGUMENTS, *(["prompt"] if prompt_column != "prompt" else [])])
    if gold_column and golds:
        _set_aside(table, ["answer"] if gold_column != "answer" else [])
        table.put(gold_column, golds)
        table.put("answer", golds)
    table = table.slice(0, len(prompts))
    table.put("prompt", prompts)
    kept = [row for row, prompt in enumerate(prompts) if prompt is not None]
    dataset = table.to_dataset()
    return dataset.select(kept, keep_in_memory=True) if len(kept) < len(prompts) else dataset


def _prompts(
    table: Table,
    maker: PromptMaker,
    prompt_column: str | None,
    gold_column: str | None,
    required_golds: list[Any] | None,
    limit: int | None,
) -> list[Any]:
    """A prompt for each row, or None where it is dropped. Rows are read a batch at a time until `limit` are usable."""
    cells = table.values(prompt_column) if prompt_column else [""] * len(table)
    wording = maker.options.prompt_template
    template = Template(wording, table, prompt_column, gold_column) if wording else None
    prefills = _prefills(table, maker.options.assistant_prefill)
    prompts: list[Any] = []
    dropped: Counter[str] = Counter()
    roles: set[str] = set()
    while (wanted := (limit or len(table)) - len(prompts) + dropped.total()) and len(prompts) < len(table):
        usable = {}
        for row in range(len(prompts), len(table))[: min(wanted, _BATCH_ROWS)]:
            prompts.append(None)
            prompt = _parsed(table, row, cells[row], required_golds[row] if required_golds else "")
            if prompt_column and is_empty(prompt):
                dropped["an empty prompt"] += 1
            elif required_golds and is_blank(required_golds[row]):
                dropped["an empty answer"] += 1
            else:
                roles.update(() if isinstance(prompt, str) else (message["role"] for message in prompt))
                usable[row] = _filled(template, prompt, row) if template else prompt
        if usable:
            made = maker.make(list(usable.values()), [prefills[row] for row in usable] if prefills else None)
            for row, prompt, fits in zip(usable, made, maker.fit(made), strict=True):
                if fits:
                    prompts[row] = prompt
                else:
                    dropped[f"a prompt longer than {maker.max_tokens} tokens"] += 1
    _report(table, prompts, dropped, roles)
    return prompts


def _parsed(table: Table, row: int, cell: Any, gold: Any) -> Prompt:
    if len(str(cell)) + len(str(gold)) > MAX_ROW_CHARS:
        raise row_too_large(f"{table.name}, row {row + 1}")
    try:
        return parse_prompt(cell)
    except ValueError as error:
        raise UserError(f"{table.name}, row {row + 1}: {error}, but this is {as_text(cell)[:80]}") from None


def _report(table: Table, prompts: list[Any], dropped: Counter[str], roles: set[str]) -> None:
    if dropped:
        causes = ", ".join(f"{count} with {cause}" for cause, count in dropped.items())
        summary = f"{table.name}: dropped {dropped.total()} of {len(prompts)} rows: {causes}."
        if dropped.total() == len(prompts):
            raise UserError(f"{summary} None is left. Check the columns and max_prompt_length.")
        table.notes.append(summary)
    if unusual := sorted(roles - ROLES):
        table.notes.append(
            f"{table.name}: some turns have the role {' or '.join(repr(role[:40]) for role in unusual[:5])}, which "
            "most chat templates skip or misread. The usual roles are system, user, assistant and tool."
        )
    if answered := sum(isinstance(prompt, list) and prompt[-1]["role"] == "assistant" for prompt in prompts):
        table.notes.append(
            f"{table.name}: {answered} prompts end in an assistant turn, which the model will see as finished. "
            "Remove it if it is the answer, or move it to a prefill column if the model is to continue it."
        )


def _filled(template: Template, prompt: Prompt, row: int) -> Prompt:
    """In a conversation, the template goes around the last user turn."""
    if isinstance(prompt, str):
        return template.fill(prompt, row)
    for message in reversed(prompt):
        if message["role"] == "user" and isinstance(message["content"], str):
            message["content"] = template.fill(message["content"], row)
            break
    return prompt


def _prefills(table: Table, option: str | None) -> list[str] | None:
    if option is not None:
        return [option] * len(table) if option else None
    prefills = [as_text(value) for value in table.values("prefill")] if "prefill" in table.columns else []
    return prefills if any(prefills) else None


def _tidy_known_columns(table: Table) -> None:
    for name in _KNOWN_COLUMNS:
        if name not in table.columns and (found := matching(name, table.columns)):
            table.rename(found[0], name)
    if "num_valid_answers" in table.columns:
        counts = [as_text(value).strip().removesuffix(".0") for value in table.values("num_valid_answers")]
        for row, count in enumerate(counts, start=1):
            if count and not (count.isdecimal() and len(count) < 100):
                raise UserError(f"{table.name}, row {row}: num_valid_answers must be a count, not {count[:40]!r}.")
        table.put("num_valid_answers", [int(count) if count else None for count in counts])


def _set_aside(table: Table, names: list[str]) -> None:
    """Keep columns whose names are needed for something else."""
    for name in names:
        if name in table.columns:
            table.rename(name, f"original_{name}")
            table.notes.append(f"{table.name}: the column {name!r} reaches reward functions as 'original_{name}'.")
