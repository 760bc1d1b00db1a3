"""A folder that a command makes from a run, which appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maxent_grpo.errors import RunError, UserError
from maxent_grpo.runs.folder import check_writable


def check_new(folder: Path) -> None:
    check_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"output_dir: {folder} is not empty. Choose a new folder.")


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """A hidden folder to write into, which takes the place of `folder` if the block ends well."""
    target = folder.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
            staged = Path(scratch) / target.name
            staged.mkdir()
            yield staged
            staged.replace(target)
    except OSError as error:
        raise RunError(f"Could not write {folder}: {error}. If the disk is full, make room.") from error
