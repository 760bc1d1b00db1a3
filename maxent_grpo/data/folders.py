"""Which of a folder's files make up a split. The rules are those of `datasets`, and no file is passed over unsaid."""

import re
import uuid
from pathlib import Path, PurePosixPath

from datasets.data_files import (
    DEFAULT_PATTERNS_ALL,
    FILES_TO_IGNORE,
    SPLIT_KEYWORDS,
    get_data_patterns,
    resolve_pattern,
    sanitize_patterns,
)
from datasets.utils.metadata import MetadataConfigs
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import DatasetCard
from yaml import YAMLError

from maxent_grpo.data.source import Source, stem
from maxent_grpo.errors import UserError, not_a_choice

Splits = dict[str, list[Path]]

_SPLIT_OF_WORD = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
_JOINED_WORDS = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?=set|data|split)")
_FILES_NAMED = 10


def visible_files(folder: Path) -> list[Path]:
    """The files that `datasets` would look at: none that is hidden, in a `__special` folder, or metadata."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and path.name not in FILES_TO_IGNORE
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not any(part.startswith("__") for part in path.relative_to(folder).parent.parts)
    ]


def listed(paths: list[Path], folder: Path) -> str:
    more = f" and {len(paths) - _FILES_NAMED} more" if len(paths) > _FILES_NAMED else ""
    return ", ".join(str(path.relative_to(folder)) for path in paths[:_FILES_NAMED]) + more


def declared_splits(folder: Path, source: Source) -> Splits | None:
    """The splits that the `configs` of a data set's card declare, as in a clone of a Hub data set."""
    card = folder / "README.md"
    if not card.is_file() or not card.read_bytes().startswith(b"---"):
        return None
    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data)
    except YAMLError as error:
        raise UserError(f"{card}: the YAML at its top is not valid. Mend it, or name a data file.\n{error}") from None
    if not configs or not all("data_files" in config for config in configs.values()):
        return None
    name = source.config or configs.get_default_config_name()
    if name is None:
        raise UserError(f"{source.config_key}: name one of the configurations of {folder}: {', '.join(configs)}.")
    if name not in configs:
        raise not_a_choice(f"{source.config_key} (of {folder})", name, configs)
    splits = sanitize_patterns(configs[name]["data_files"])
    return {
        str(split): [folder / file for file in _matches(patterns, folder.absolute().as_posix())]
        for split, patterns in splits.items()
    }


def configuration(folder: Path, files: list[Path], source: Source, warnings: list[str]) -> Path:
    """The subfolder or file that `source.config` picks, among those whose names are not those of splits."""
    if source.config is None or source.config == "default":
        return folder
    tops = {folder / path.relative_to(folder).parts[0] for path in files}
    choices = {stem(top.name): top for top in sorted(tops) if top.name != "data" and not _split_words(stem(top.name))}
    if source.config in choices:
        return choices[source.config]
    if len(choices) > 1 or any(top.is_dir() for top in choices.values()):
        raise not_a_choice(f"{source.config_key} (of {folder})", source.config, choices)
    warnings.append(f"{source.config_key}: {folder} has no configurations, so {source.config!r} has no effect.")
    return folder


def find_splits(folder: Path, files: list[Path]) -> Splits:
    """The files of each split that their paths name. The name of a folder counts before that of a file.

    `datasets` is shown empty files of the same names in lower case, with words such as `mathTest` parted. It would
    take `Test.csv` and `testset.jsonl` for training data, and a script named `test_reader.py` for a split.
    """
    memory, root = MemoryFileSystem(), f"memory:///{uuid.uuid4().hex}"
    unplaced = {_plain_name(path.relative_to(folder), number): path for number, path in enumerate(files)}
    splits: Splits = {}
    try:
        for name in unplaced:
            memory.touch(f"{root}/{name}")
        # `datasets` stops at the first rule that finds a split, so it is asked again about the files that are left.
        while unplaced and (patterns := get_data_patterns(root)) != DEFAULT_PATTERNS_ALL:
            found = {str(split): _matches(split_patterns, root) for split, split_patterns in patterns.items()}
            for split, names in found.items():
                splits[split] = sorted([*splits.get(split, []), *(unplaced[name] for name in names)])
            for name in set().union(*found.values()):
                memory.rm_file(f"{root}/{name}")
                del unplaced[name]
    finally:
        for name in unplaced:
            memory.rm_file(f"{root}/{name}")
    # What is named for training and for a held-out split too, as `test_from_train.jsonl` is, cannot be both.
    held_out = {path for split, paths in splits.items() if split != "train" for path in paths}
    both = held_out & set(splits.get("train", []))
    return {split: [path for path in paths if path not in both] for split, paths in splits.items()}


def named_splits(folder: Path, files: list[Path], splits: Splits, source: Source) -> Splits:
    """The splits that the recipe calls otherwise than `datasets` does, such as `dev` or `hard`."""
    named = {}
    for name in set(source.split_names()) - set(splits) - {"train"}:
        word = re.compile(rf"(?<![a-z]){re.escape(name.lower())}(?![a-z])")
        among = splits.get(_SPLIT_OF_WORD[name], []) if name in _SPLIT_OF_WORD else files
        own = [path for path in among if word.search(path.relative_to(folder).as_posix().lower())]
        if own or (among and name in _SPLIT_OF_WORD):
            named[name] = own or among
    return named


def short_name(name: str) -> str:
    """What a set is called: its file's stem or its id, but its folder's name for `gsm8k/train.jsonl`."""
    parts = [stem(part) for part in PurePosixPath(name.rpartition(":")[2]).parts]
    telling = [part for part in parts if set(_words(part)) - {*_SPLIT_OF_WORD, "data", "set", "of"}]
    return re.sub(r"[-_.]*[*?][-_.*?]*", "_", (telling or parts or [name])[-1]).strip("_") or "data"


def _plain_name(path: Path, number: int) -> str:
    parted = _JOINED_WORDS.sub(r"\1_", re.sub(r"(?<=[a-z])(?=Train|Test|Val)", "_", path.as_posix()).lower())
    # The number keeps apart two names that differ in letter case alone.
    return re.sub(r"[^\w./-]", "_", parted) + f".{number}"


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", _plain_name(Path(name), 0))


def _split_words(name: str) -> set[str]:
    return set(_words(name)) & set(_SPLIT_OF_WORD)


def _matches(patterns: list[str], root: str) -> list[str]:
    """The paths below `root` that any of the patterns finds."""
    found: set[str] = set()
    for pattern in patterns:
        try:
            found.update(resolve_pattern(pattern, root))
        except FileNotFoundError:
            continue
    return sorted(path.removeprefix(root).lstrip("/") for path in found)
