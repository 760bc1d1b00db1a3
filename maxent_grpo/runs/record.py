"""Which files of a folder are the run's own. A run replaces and deletes these, and no others.

The record is a hidden file with one name on each line. A name is added before its file is written, so a kill never
leaves a file of the run unrecorded.
"""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from maxent_grpo.errors import UserError
from maxent_grpo.runs.checkpoints import checkpoints, listed_files
from maxent_grpo.runs.unrecorded import files_of_unrecorded_run

RECORD_FILE = ".maxent-files"
# People write their own in place of these two, so what they hold decides, and not the record.
_MARKS = {
    "README.md": ("\n- maxent-grpo\n", "\n- generated_from_trainer\n"),
    "report.html": (" · maxent-grpo</title>", '<meta name="generator" content="maxent-grpo"'),
}
_HEAD_BYTES = 8192


def own_files(folder: Path, prefix: str | tuple[str, ...] = "") -> set[str]:
    """The run's files that exist, by their paths within the folder. `prefix` spares a look at all the others."""
    if (record := folder / RECORD_FILE).exists():
        names = set(record.read_text("utf-8", "replace").split("\n")) - _MARKS.keys()
    else:
        names = files_of_unrecorded_run(folder)
    names |= {name for name in _MARKS if _is_marked(folder / name)}
    for checkpoint in checkpoints(folder):
        names |= {f"{checkpoint.name}/{name}" for name in listed_files(checkpoint)}
    links = tuple(f"{path.name}/" for path in folder.glob("checkpoint-*") if path.is_symlink())  # to another's files
    names = {name for name in names if name.startswith(prefix) and not name.startswith(links)}
    return {name for name in names if _is_inside(name) and (folder / name).is_file()}


def foreign_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of the names that exist in the folder and are not the run's."""
    present = tuple(name for name in names if os.path.lexists(folder / name))
    return sorted(set(present) - own_files(folder, present)) if present else []


def check_not_taken(folder: Path, names: Iterable[str]) -> None:
    if taken := foreign_files(folder, names):
        raise UserError(
            f"output_dir: {folder} holds {', '.join(taken)}, which the run would replace but did not write. "
            f"Move {'it' if len(taken) == 1 else 'them'} away, or choose another output_dir."
        )


def claim(folder: Path, *names: str) -> None:
    """Record files that the run is about to write. A name that someone else's file has is a `UserError`."""
    check_not_taken(folder, names)
    adopt(folder, names)


def adopt(folder: Path, names: Iterable[str]) -> None:
    """Record files as the run's own, whatever is there now."""
    record = folder / RECORD_FILE
    if not record.exists():
        rewrite(folder)
    with record.open("a", encoding="utf-8") as file:
        file.write("".join(f"\n{name}" for name in names))  # the line break first, in case the last line was torn


def rewrite(folder: Path) -> None:
    """Leave out the files that are gone, so that their names are free for anyone."""
    replace_text(folder / RECORD_FILE, "\n".join(sorted(own_files(folder))))


def delete(folder: Path, names: Iterable[str]) -> None:
    """Delete files that `own_files` named, in order, and the folders that this empties."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        _remove_empty_parents(folder, name)


def move(folder: Path, names: Iterable[str], place: str) -> None:
    """Move files that `own_files` named into a subfolder."""
    for name in names:
        adopt(folder, [f"{place}/{name}"])
        (folder / place / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(folder / place / name)
        _remove_empty_parents(folder, name)


def replace_text(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_empty_parents(folder: Path, name: str) -> None:
    for parent in PurePosixPath(name).parents[:-1]:
        try:
            (folder / parent).rmdir()
        except OSError:
            return


def _is_inside(name: str) -> bool:
    return bool(name) and "\0" not in name and not Path(name).is_absolute() and ".." not in Path(name).parts


def _is_marked(path: Path) -> bool:
    if path.name not in _MARKS or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    found = [mark in head for mark in _MARKS[path.name]]
    return all(found) if path.name == "README.md" else any(found)
