"""The text of a file, gzipped or not, in whatever encoding it was saved."""

import gzip
import json
import re
from pathlib import Path

from charset_normalizer import from_bytes

from maxent_grpo.errors import UserError

_ARCHIVE_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# What UTF-8 makes of accented letters and mathematical signs. Beside other bytes, it shows two files joined.
_UTF8_SEQUENCE = re.compile(rb"[\xc2\xc3\xce\xcf][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
# Words of another alphabet, or bytes that Windows-1252 lacks. Without these charset_normalizer is not asked, since it
# refuses Western text that is dense with signs such as "90°".
_MAYBE_FOREIGN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    """Unicode, else `encoding`, else Windows-1252 if the text is plausible as that. Every line ends in a newline."""
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    if data.startswith(_ARCHIVE_MARKS):
        raise UserError(f"{path}: this is a spreadsheet or an archive, not text. Export it as CSV.")
    try:
        # Valid Unicode is not put to charset_normalizer, which reads UTF-8 such as "∫₀¹ x² dx" as Windows-1252.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        is_foreign = _MAYBE_FOREIGN.search(data) and not from_bytes(data, cp_isolation=["cp1252"])
        if not encoding and (is_foreign or _UTF8_SEQUENCE.search(data)):
            line = data.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{path}, line {line}: the text is not UTF-8. Save it as UTF-8, or name its encoding with "
                "dataset_encoding, such as cp1252 or cp1251."
            ) from None
        if not encoding:
            notes.append(f"{path}: not UTF-8, so it was read as Windows-1252. Set dataset_encoding if that is wrong.")
        text = data.decode(encoding or "cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")
