"""Local data: one file, a pattern of files, a folder of them, or a `save_to_disk` folder."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, load_from_disk

from maxent_grpo.data.csv_files import read_csv
from maxent_grpo.data.folders import (
    Splits,
    configuration,
    declared_splits,
    find_splits,
    listed,
    named_splits,
    visible_files,
)
from maxent_grpo.data.json_files import read_json
from maxent_grpo.data.source import Source
from maxent_grpo.data.table import Table, in_memory
from maxent_grpo.data.text_files import read_text
from maxent_grpo.errors import UserError

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
# Files of these kinds are likely to hold rows, but are not read.
UNREAD_SUFFIXES = (".txt", ".xls", ".xlsx", ".arrow", ".zip", ".gz", ".zst", ".bz2", ".xz", ".jsnol", ".jsonlines")


def file_format(path: Path) -> str | None:
    """The reader that a file's extension asks for."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_local(path: Path, source: Source) -> Table:
    """The split of a file or folder that `source` asks for."""
    warnings: list[str] = []
    with _readable(source):
        if path.is_dir():
            table = _read_folder(path, source, warnings)
        else:
            table = source.read_whole(_read_files([path], path.parent, source))
    table.warnings += warnings
    return table


def read_matches(matches: list[Path], source: Source) -> Table:
    """All the files that a pattern found, unless their names say that they are of several splits."""
    folder = Path(os.path.commonpath([path.parent for path in matches]))
    warnings: list[str] = []
    with _readable(source):
        files = _data_files(matches, folder, source, warnings)
        splits = find_splits(folder, files)
        table = _read_split(folder, files, splits if len(splits) > 1 else {}, source, warnings)
    table.warnings += warnings
    return table


@contextmanager
def _readable(source: Source) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, EOFError, KeyError, ValueError, zlib.error, pa.ArrowException) as error:
        raise UserError(
            f"{source.key}: {source.name} cannot be read ({error}). Is it whole, and in its encoding?"
        ) from None


def _read_folder(folder: Path, source: Source, warnings: list[str]) -> Table:
    if declared := declared_splits(folder, source):
        return source.read_split(list(declared), lambda split: _read_files(declared[split], folder, source))
    if source.config and (folder / source.config).is_dir():
        folder /= source.config
    elif source.config and not _is_saved(folder):
        folder = configuration(folder, list(filter(file_format, visible_files(folder))), source, warnings)
    if folder.is_file():
        return source.read_whole(_read_files([folder], folder.parent, source))
    if _is_saved(folder):
        saved = load_from_disk(str(folder))
        if isinstance(saved, Dataset):
            return source.read_whole(Table.from_dataset(source.name, saved))
        return source.read_split(list(saved), lambda split: Table.from_dataset(source.name, saved[split]))
    files = _data_files(visible_files(folder), folder, source, warnings)
    return _read_split(folder, files, find_splits(folder, files), source, warnings)


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _data_files(paths: list[Path], folder: Path, source: Source, warnings: list[str]) -> list[Path]:
    formats = ", ".join(_FORMATS)
    if not (files := list(filter(file_format, paths))):
        raise UserError(f"{source.key}: {source.name} holds no {formats} file and is no save_to_disk folder.")
    if unread := [path for path in paths if not file_format(path) and path.suffix.lower() in UNREAD_SUFFIXES]:
        warnings.append(f"{source.name}: left out, as only {formats} files are read: {listed(unread, folder)}.")
    return files


def _read_split(folder: Path, files: list[Path], splits: Splits, source: Source, warnings: list[str]) -> Table:
    splits = splits | named_splits(folder, files, splits, source)
    if not splits:
        return source.read_whole(_read_files(files, folder, source))
    if left_out := sorted(set(files).difference(*splits.values())):
        warnings.append(
            f"{source.name}: left out, as their paths do not name one split: {listed(left_out, folder)}. "
            "To use one, put train or test in its name, or move it into a folder of that name."
        )
    available = [split for split, paths in splits.items() if paths]
    if left_out and (not available or set(source.split_names()) - set(available)):
        raise UserError(f"{source.split_key}: no file is of the split {source.split or 'test'!r}. {warnings[-1]}")
    return source.read_split(available, lambda split: _read_files(splits[split], folder, source))


def _read_files(paths: list[Path], folder: Path, source: Source) -> Table:
    formats = {file_format(path) for path in paths}
    if not formats:
        raise UserError(f"{source.key}: the files that the card of {source.name} lists for this split are not there.")
    if None in formats:
        raise UserError(
            f"{source.key}: the extension of {paths[0]} is not one of {', '.join(_FORMATS)}. "
            "Rename the file, or export it in one of these formats."
        )
    if len(formats) > 1:
        raise UserError(
            f"{source.key}: {source.name} mixes formats ({listed(paths, folder)}). Name one file, or keep one format."
        )
    notes = [f"{source.name}: {len(paths)} files are read as one: {listed(paths, folder)}."] if len(paths) > 1 else []
    if formats == {"parquet"}:
        arrow = pa.concat_tables([pq.ParquetFile(path).read() for path in paths], promote_options="permissive")
        table = Table.from_dataset(source.name, in_memory(arrow))
    else:
        table = Table.from_rows(source.name, (row for path in paths for row in _text_rows(path, source, notes)))
    table.notes, table.is_csv = notes, formats == {"csv"}
    return table


def _text_rows(path: Path, source: Source, notes: list[str]) -> Iterator[dict[str, Any]]:
    text = read_text(path, source.encoding, notes)
    if file_format(path) == "csv":
        return read_csv(path, text, source.header_names(), source.gold.names(), notes)
    return read_json(path, text, source.header_names(), notes)
