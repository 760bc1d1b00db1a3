"""Local data: one file, a folder of files, or a `save_to_disk` folder."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, load_from_disk

from maxent_grpo.data.csv_files import read_csv
from maxent_grpo.data.json_files import read_json
from maxent_grpo.data.source import Source
from maxent_grpo.data.table import Table, in_memory
from maxent_grpo.data.text_files import read_text
from maxent_grpo.errors import UserError

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")


def file_format(path: Path) -> str | None:
    """The reader that a file's extension asks for."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_local(path: Path, source: Source) -> Table:
    """The split of a file or folder that `source` asks for."""
    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            saved = load_from_disk(str(path))
            if isinstance(saved, Dataset):
                return source.read_whole(Table.from_dataset(source.name, saved))
            return source.read_split(list(saved), lambda split: Table.from_dataset(source.name, saved[split]))
        if path.is_dir():
            return _read_folder(path, source)
        return source.read_whole(_read_files([path], source))
    except UserError:
        raise
    except (OSError, EOFError, KeyError, ValueError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{source.key}: {path} cannot be read ({error}). Is it whole, and in its encoding?") from None


def _read_folder(folder: Path, source: Source) -> Table:
    """Files belong to the split that their path names, as train.jsonl and test/part-0.parquet do."""
    if source.config and (folder / source.config).is_dir():
        folder /= source.config
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if file_format(path) and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise UserError(f"{source.key}: {folder} holds no {', '.join(_FORMATS)} file and is no save_to_disk folder.")
    names = {*_SPLIT_NAMES, *source.split_names()}
    splits: dict[str, list[Path]] = {}
    for path in files:
        relative = str(path.relative_to(folder)).lower()
        if found := [name for name in names if re.search(rf"(?<![a-z]){re.escape(name.lower())}(?![a-z])", relative)]:
            splits.setdefault(max(sorted(found), key=len), []).append(path)
    if splits:
        return source.read_split(list(splits), lambda split: _read_files(splits[split], source))
    return source.read_whole(_read_files(files, source))


def _read_files(paths: list[Path], source: Source) -> Table:
    formats = {file_format(path) for path in paths}
    if None in formats:
        raise UserError(
            f"{source.key}: the extension of {paths[0]} is not one of {', '.join(_FORMATS)}. "
            "Rename the file, or export it in one of these formats."
        )
    if len(formats) > 1:
        listed = ", ".join(path.name for path in paths[:10])
        raise UserError(f"{source.key}: {source.name} mixes formats ({listed}). Name one file, or keep one format.")
    if formats == {"parquet"}:
        arrow = pa.concat_tables([pq.ParquetFile(path).read() for path in paths], promote_options="permissive")
        return Table.from_dataset(source.name, in_memory(arrow))
    notes: list[str] = []
    table = Table.from_rows(source.name, (row for path in paths for row in _text_rows(path, source, notes)))
    table.notes = notes
    return table


def _text_rows(path: Path, source: Source, notes: list[str]) -> Iterator[dict[str, Any]]:
    text = read_text(path, source.encoding, notes)
    prompt_names = source.prompt.names() | source.template_names
    if file_format(path) == "csv":
        return read_csv(path, text, prompt_names, source.gold.names(), notes)
    return read_json(path, text, prompt_names, notes)
