"""The keys of a recipe that say where the rows come from and how a row becomes a prompt."""

from dataclasses import dataclass, field
from typing import Any

from maxent_grpo.errors import UserError


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class DataOptions:
    """Where the rows come from, and how a row becomes a prompt."""

    dataset_name: str | None = _option(
        None,
        "The training set: a Hub id, a save_to_disk folder, a JSONL, JSON, CSV, TSV or Parquet file, a folder or "
        "pattern of such files, task:NAME, reasoning_gym:NAME, or file.py:function.",
    )
    dataset_mixture: dict[str, Any] | None = field(
        default=None,
        metadata={
            "help": "Several training sets in place of dataset_name, in open-r1's form: "
            "{datasets: [{id, config, split, columns, weight}], seed, test_split_size}."
        },
    )
    dataset_config: str | None = _option(
        None, "The configuration (subset) of a Hub data set or a folder, or the settings of a reasoning-gym generator."
    )
    dataset_train_split: str = _option("train", "The split to train on. A slice such as train[:90%] works too.")
    dataset_prompt_column: str | None = _option(
        None, "The column of prompts. By default the one named prompt, problem or question, in any letter case."
    )
    dataset_solution_column: str | None = _option(
        None, "The column of gold answers. By default the one named answer or solution, in any letter case."
    )
    dataset_encoding: str | None = _option(
        None, "The encoding of text files that are not Unicode, such as cp1251. Windows-1252 is found without it."
    )
    eval_dataset_name: str | list[str] | dict[str, Any] | None = field(
        default=None,
        metadata={"help": "The evaluation set: one source, a list, or a mapping from benchmark name to source."},
    )
    eval_dataset_config: str | None = _option(None, "The configuration (subset) of a Hub evaluation set.")
    eval_dataset_split: str | None = _option(
        None,
        "The split to evaluate on: by default test, else validation. Without eval_dataset_name it is a split of "
        "dataset_name.",
    )
    eval_dataset_prompt_column: str | None = _option(
        None, "The evaluation set's column of prompts. By default dataset_prompt_column, where the set has it."
    )
    eval_dataset_solution_column: str | None = _option(
        None, "The evaluation set's column of gold answers. By default dataset_solution_column, where the set has it."
    )
    system_prompt: str | None = _option(None, "A system turn for every prompt that has none of its own.")
    prompt_template: str | None = _option(
        None, "Text around each prompt, with {prompt} or any column's name in braces. LaTeX braces are left alone."
    )
    chat_template: str | None = _option(None, "A Jinja chat template to use in place of the tokenizer's own.")
    use_chat_template: bool = _option(
        True, "Set to false to keep plain-text prompts plain though the tokenizer has a chat template (base models)."
    )
    assistant_prefill: str | None = _option(
        None, "Text that opens the assistant's turn. It replaces a prefill column, so an empty text turns that off."
    )
    max_prompt_length: int | None = _option(None, "Rows whose prompt has more tokens are dropped and counted.")
    max_train_samples: int | None = _option(None, "Use the first N usable training rows. A task generates 512.")
    max_eval_samples: int | None = _option(None, "Use the first N usable rows of each benchmark. A task generates 64.")
    task_difficulty: int = _option(1, "The difficulty of a built-in task, or the level of ModeBench's rows, from 1.")

    def __post_init__(self) -> None:
        for key in ("max_prompt_length", "max_train_samples", "max_eval_samples", "task_difficulty"):
            value = vars(self)[key]
            if value is not None and value < 1:
                raise UserError(f"{key}: must be 1 or more, not {value}. Leave it out for the default.")
        if self.dataset_encoding is not None:
            try:
                "".encode(self.dataset_encoding)
            except LookupError:
                raise UserError(
                    f"dataset_encoding: {self.dataset_encoding!r} is not a text encoding. Use a name such as cp1251."
                ) from None
