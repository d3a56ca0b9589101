"""Decides what a run with no checkpoint starts from: nothing or the stored run, and on which text."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fla_book.lab.files import book_text
from fla_book.ops.rwkv7.model import RWKV7
from fla_book.tools.errors import ToolError
from fla_book.tools.language.corpora import ByteText, Documents
from fla_book.tools.language.run_folder import Progress
from fla_book.tools.language.settings import Settings, new_settings, resumed_settings
from fla_book.tools.language.text import TextFile, require_enough, sha256, text_of

# A run in format 1 holds no copy of the book. This is the hash of the chapters that were shipped with that format.
FORMAT_1_BOOK_SHA256 = "c1b8aefcd66d56ea30e9fa60164a01183ad9c7d6b33478ea8b67ac9327e30ac4"


@dataclasses.dataclass(frozen=True)
class Request:
    """The options that say which run is meant."""

    folder: Path
    settings: Mapping[str, Any]  # only those that were given
    checkpoint: Path | None = None
    state: Path | None = None
    state_only: bool = False


@dataclasses.dataclass(frozen=True)
class Start:
    progress: Progress
    corpus: ByteText | Documents
    model: RWKV7 | None = None  # from the checkpoint, if that was opened
    has_new_text: bool = False


def another_text(folder: Path) -> ToolError:
    remedy = "name the same files, unchanged and in the same order, or choose another --out"
    return ToolError(f"the run in {folder} began on another text; {remedy}")


def from_scratch(request: Request, stored: Progress | None, files: Sequence[TextFile], defaults: Settings) -> Start:
    has_new_text = False
    if stored is None:
        text = text_of(files) if files else book_text()
        progress = Progress(new_settings(request.settings, defaults), sha256(text))
    else:
        progress = stored
        progress.settings = resumed_settings(stored.settings, request.settings, stored.done)
        text = _text_in_files(progress, files) if files else progress.book or book_text()
        if not files:
            has_new_text = _move_to_this_edition(progress, text)
    if sha256(text) != progress.text_sha256:
        raise another_text(request.folder)
    require_enough(text, progress.settings.length)
    if not files:
        progress.book = text  # the reader edits the chapters, and an upgrade replaces them
    return Start(progress, ByteText(text, progress.settings), has_new_text=has_new_text)


def _text_in_files(progress: Progress, files: Sequence[TextFile]) -> bytes:
    as_saved = b"".join(each.content for each in files)  # what a run that began in format 1 trains on, UTF-8 or not
    return as_saved if sha256(as_saved) == progress.text_sha256 else text_of(files)


def _move_to_this_edition(progress: Progress, book: bytes) -> bool:
    """For a run in format 1 on the book. Returns whether it will take steps on a text that is new to it."""
    if progress.text_sha256 != FORMAT_1_BOOK_SHA256 or sha256(book) == progress.text_sha256:
        return False
    progress.text_sha256 = sha256(book)
    has_steps_left = progress.done < progress.settings.steps
    if has_steps_left:
        progress.best_step, progress.best_weights = None, {}  # a loss on one text is no mark for another
    return has_steps_left
