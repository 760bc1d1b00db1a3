"""`dataset_mixture`: several sets, joined and shuffled as open-r1 does it."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from maxent_grpo.data.folders import short_name
from maxent_grpo.data.source import Source, numbered
from maxent_grpo.errors import UserError, not_a_choice

Keys = TypeVar("Keys", bound=BaseModel)


class SetKeys(BaseModel):
    """What a set of a mixture, or a benchmark, may choose for itself."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    config: str | None = None
    split: str | None = None
    prompt_column: str | None = None
    solution_column: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    reward_funcs: list[str] | str | None = None

    def applied_to(self, source: Source) -> Source:
        rewards = self.reward_funcs.split(",") if isinstance(self.reward_funcs, str) else self.reward_funcs
        return replace(
            source,
            config=self.config or source.config,
            split=self.split or source.split,
            prompt=replace(source.prompt, given=self.prompt_column or source.prompt.given),
            gold=replace(source.gold, given=self.solution_column or source.gold.given),
            rewards=source.rewards if rewards is None else tuple(name.strip() for name in rewards),
            # A null counts here: it takes the recipe's text away for this set.
            **self.model_dump(include={"prompt_template", "system_prompt"}, exclude_unset=True),
        )


class _Entry(SetKeys):
    id: str = Field(min_length=1)
    name: str | None = None
    columns: list[str] | None = None
    weight: float | None = Field(None, gt=0, le=1)


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    datasets: list[Any] = Field(min_length=1)
    seed: int = Field(0, ge=0)
    test_split_size: float | None = Field(None, gt=0, allow_inf_nan=False)


def validated(model: type[Keys], value: Any, key: str) -> Keys:
    """`value` as a model of pydantic, or an error that lists all its faults."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        faults = [
            str(not_a_choice(key, fault["loc"][0], model.model_fields))
            if fault["type"] == "extra_forbidden"
            else f"{key}: {'.'.join(map(str, fault['loc'][:1]))}: {fault['msg']}."
            if fault["loc"]
            else f"{key}: must be a mapping with the keys {', '.join(model.model_fields)}."
            for fault in error.errors()
        ]
        raise UserError("\n".join(dict.fromkeys(faults))) from None


@dataclass(frozen=True)
class Part:
    """One set of a mixture: the columns that it keeps, and the share of its rows."""

    source: Source
    columns: list[str] | None
    weight: float | None


@dataclass(frozen=True)
class Mixture:
    """The sets by the name that the `source` column gives them."""

    parts: dict[str, Part]
    seed: int
    held_out: float | None

    @classmethod
    def parse(cls, value: Any, base: Source) -> "Mixture":
        """`base` has the recipe's own data keys. Its columns are used by each set that has them."""
        keys = validated(_Keys, value, "dataset_mixture")
        entries = [
            validated(_Entry, {"id": entry} if isinstance(entry, str) else entry, f"dataset_mixture, set {number}")
            for number, entry in enumerate(keys.datasets, start=1)
        ]
        base = replace(
            base,
            key="dataset_mixture",
            config=None,
            split_key="split in dataset_mixture",
            split="train",
            prompt=replace(base.prompt, key="prompt_column", given=None, inherited=base.prompt.given),
            gold=replace(base.gold, key="solution_column", given=None, inherited=base.gold.given),
        )
        short = [entry.name or short_name(entry.id) for entry in entries]
        names = [
            f"{name}_{entry.config}" if short.count(name) > 1 and entry.config else name
            for name, entry in zip(short, entries, strict=True)
        ]
        parts = {
            name: Part(entry.applied_to(replace(base, name=entry.id.strip(), label=name)), entry.columns, entry.weight)
            for name, entry in zip(numbered(names), entries, strict=True)
        }
        return cls(parts, keys.seed, keys.test_split_size)

    def shuffled(self, rows: list[int]) -> list[int]:
        """The order that `Dataset.shuffle(seed)` gives."""
        return [rows[index] for index in np.random.default_rng(self.seed).permutation(len(rows))]

    def share(self, part: Part, size: int) -> list[int]:
        """The rows that a set of `size` rows contributes."""
        rows = list(range(size))
        if part.weight is None:
            return rows
        if size and not int(size * part.weight):
            raise UserError(
                f"dataset_mixture: a weight of {part.weight} leaves none of {part.source.name}'s {size} rows."
            )
        return self.shuffled(rows)[: int(size * part.weight)]

    def divide(self, rows: list[int]) -> tuple[list[int], list[int]]:
        """The training rows and the held-out ones, as `Dataset.train_test_split` parts the shuffled sets."""
        rows = self.shuffled(rows)
        if self.held_out is None:
            return rows, []
        count = math.ceil(self.held_out * len(rows)) if self.held_out < 1 else int(self.held_out)
        if count >= len(rows):
            raise UserError(
                f"dataset_mixture: test_split_size holds out {count} of {len(rows)} rows, which leaves none to train "
                "on. Give a share below 1, or a smaller count."
            )
        rows = self.shuffled(rows)
        return rows[count:], rows[:count]
