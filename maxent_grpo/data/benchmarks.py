"""The sources that a recipe's data keys stand for: what to train on, and any number of benchmarks."""

import os
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pydantic import Field

from maxent_grpo.data.columns import ColumnChoice, gold_choice, prompt_choice
from maxent_grpo.data.folders import short_name
from maxent_grpo.data.generated import is_generated
from maxent_grpo.data.mixture import Mixture, SetKeys, validated
from maxent_grpo.data.options import DataOptions
from maxent_grpo.data.routing import usual_reward
from maxent_grpo.data.source import Source, numbered, stem
from maxent_grpo.errors import UserError

# The original MaxEnt-GRPO looks these up in a table of its own.
_NICKNAMES = {"aime", "aime24", "aime25", "amc", "amc23", "math", "math500", "minerva", "olympiad", "olympiad_bench"}


class _Benchmark(SetKeys):
    source: str = Field(pattern=r"\S")


def train_source(options: DataOptions) -> Source:
    return Source(
        key="dataset_name",
        name=(options.dataset_name or "").strip(),
        config=options.dataset_config,
        split_key="dataset_train_split",
        split=options.dataset_train_split,
        prompt=prompt_choice("dataset_prompt_column", options.dataset_prompt_column),
        gold=gold_choice("dataset_solution_column", options.dataset_solution_column),
        limit=options.max_train_samples,
        encoding=options.dataset_encoding,
        prompt_template=options.prompt_template,
        system_prompt=options.system_prompt,
    )


def mixture_of(options: DataOptions) -> Mixture | None:
    return None if options.dataset_mixture is None else Mixture.parse(options.dataset_mixture, train_source(options))


def default_rewards(options: DataOptions) -> list[str]:
    """The rewards of a recipe that names none: each set's own, or the usual one for its kind."""
    if mixture := mixture_of(options):
        sources = [part.source for part in mixture.parts.values()]
        return list(dict.fromkeys(name for one in sources for name in one.rewards or [usual_reward(one.name)]))
    return [usual_reward(str(options.dataset_name or options.eval_dataset_name))]


def eval_sources(options: DataOptions) -> Source | dict[str, Source] | None:
    """One unnamed evaluation set, several by name, or none. A mixture's held-out share is not among them."""
    given, mixture = as_list(options.eval_dataset_name), mixture_of(options)
    if isinstance(given, dict) and given:
        sources = {str(name): _benchmark(options, mixture, entry, str(name)) for name, entry in given.items()}
    elif given:
        sources = _named(
            [_benchmark(options, mixture, entry) for entry in (given if isinstance(given, list) else [given])]
        )
    elif mixture:
        parts = {} if mixture.held_out else mixture.parts
        return {name: own for name, part in parts.items() if (own := _own_split(options, part.source))} or None
    else:
        return _own_split(options, train_source(options))
    if nicknames := [one.name for one in sources.values() if one.name.lower() in _NICKNAMES and not _exists(one.name)]:
        raise UserError(
            f"eval_dataset_name: {', '.join(nicknames)}: this package keeps no list of benchmarks by short name. Give "
            "each one's Hub id or file, as in `eval_dataset_name: {math: HuggingFaceH4/MATH-500, amc: amc.jsonl}`."
        )
    return next(iter(sources.values())) if isinstance(given, str) else sources


def as_list(given: Any) -> Any:
    """`a.jsonl,b.jsonl` is a list, unless a file has that name."""
    if isinstance(given, str) and "," in given and not _exists(given):
        return [name.strip() for name in given.split(",") if name.strip()]
    return given


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises for text that is no path)


def _own_split(options: DataOptions, train: Source) -> Source | None:
    """The held-out split of a training source, if the recipe names one or the source makes its own."""
    if not train.name or not (options.eval_dataset_split or is_generated(train.name)):
        return None
    return replace(_for_evaluation(options, train, train.name), key=train.key, train_split=train.split)


def _benchmark(options: DataOptions, mixture: Mixture | None, entry: Any, name: str | None = None) -> Source:
    """An entry is a source, or a mapping with keys for that benchmark. It is read as its namesake in a mixture is."""
    keys = validated(_Benchmark, entry if isinstance(entry, dict) else {"source": entry}, "eval_dataset_name")
    source, train = keys.source.strip(), train_source(options)
    if mixture:
        namesake = mixture.parts.get(name or "") or mixture.parts.get(short_name(source))
        train = namesake.source if namesake else replace(train, label=name or short_name(source))
    return keys.applied_to(_for_evaluation(options, train, source))


def _for_evaluation(options: DataOptions, train: Source, name: str) -> Source:
    def choice(of_training: ColumnChoice, key: str) -> ColumnChoice:
        return replace(
            of_training, key=key, given=vars(options)[key], inherited=of_training.given or of_training.inherited
        )

    return replace(
        train,
        key="eval_dataset_name",
        name=name,
        config=options.eval_dataset_config or (train.config if name == train.name else None),
        split_key="eval_dataset_split",
        split=options.eval_dataset_split,
        prompt=choice(train.prompt, "eval_dataset_prompt_column"),
        gold=choice(train.gold, "eval_dataset_solution_column"),
        limit=options.max_eval_samples,
        is_training=False,
    )


def _named(sources: list[Source]) -> dict[str, Source]:
    """Name each by its file's stem or its id; where those clash, by its folder too; and then by a number."""
    paths = [PurePath(source.name.rpartition(":")[2]) for source in sources]
    stems = [short_name(str(path)) if "*" in path.name else stem(path.name) for path in paths]
    names = [
        f"{path.parent.name}_{name}" if stems.count(name) > 1 and path.parent.name else name
        for path, name in zip(paths, stems, strict=True)
    ]
    return dict(zip(numbered(names), sources, strict=True))
