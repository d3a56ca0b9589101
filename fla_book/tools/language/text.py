"""The text of a training run: the user's files, or else the book."""

import dataclasses
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from fla_book.runtime.storage import LFS_POINTER, LFS_POINTER_START
from fla_book.tools.errors import ToolError

REMEDY = "If it is UTF-16 or in a code page such as cp1252, save it as UTF-8. If it is compressed, unpack it"


@dataclasses.dataclass(frozen=True)
class TextFile:
    path: Path
    content: bytes

    def text(self) -> bytes:
        """As UTF-8, with no byte-order mark and with Unix line ends, however it was saved."""
        if self.content.startswith(LFS_POINTER_START):
            raise ToolError(f"{self.path} is {LFS_POINTER}")
        try:
            decoded = io.TextIOWrapper(io.BytesIO(self.content), encoding="utf-8-sig").read()
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self._refusal(line, error.object[error.start]) from error
        if "\0" in decoded:  # UTF-16 with no byte-order mark can be valid UTF-8, but is full of these
            raise self._refusal(decoded.count("\n", 0, decoded.index("\0")) + 1, 0)
        if not decoded:
            raise ToolError(f"{self.path} is empty; expected a text to train on")
        return decoded.encode()

    def _refusal(self, line: int, byte: int) -> ToolError:
        return ToolError(f"{self.path} is not UTF-8 text: line {line} has the byte {byte:#04x}. {REMEDY}")


def read_files(paths: Sequence[Path]) -> list[TextFile]:
    return [TextFile(path, path.read_bytes()) for path in paths]


def text_of(files: Sequence[TextFile]) -> bytes:
    return b"".join(each.text() for each in files)


def sha256(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def require_enough(text: bytes, length: int) -> None:
    if len(text) < (least := 10 * (length + 1)):
        raise ToolError(
            f"the text is too short, at {len(text):,} bytes: a tenth is held out, so --length {length} needs {least:,}"
        )
