"""Decides what `fla-book train` starts from: a new run or the stored one, and on which text."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fla_book.lab.files import book_text
from fla_book.tools.errors import ToolError
from fla_book.tools.language.run_folder import Progress, read_progress
from fla_book.tools.language.settings import Settings, new_settings, resumed_settings
from fla_book.tools.language.text import TextFile, require_enough, sha256, text_of

# A run in format 1 holds no copy of the book. This is the hash of the chapters that were shipped with that format.
FORMAT_1_BOOK_SHA256 = "c1b8aefcd66d56ea30e9fa60164a01183ad9c7d6b33478ea8b67ac9327e30ac4"


@dataclasses.dataclass(frozen=True)
class Start:
    progress: Progress
    text: bytes
    has_new_text: bool = False


def starting_point(folder: Path, files: Sequence[TextFile], asked: Mapping[str, Any], defaults: Settings) -> Start:
    stored = read_progress(folder)
    if stored is None or not stored.done:
        text = text_of(files) if files else book_text()
        start = Start(Progress(new_settings(asked, defaults), sha256(text)), text)
    else:
        stored.settings = resumed_settings(stored.settings, asked, stored.done)
        start = _with_files(stored, files) if files else _with_the_book(stored)
    progress = start.progress
    if sha256(start.text) != progress.text_sha256:
        raise ToolError(f"the run in {folder} began on another text; name the same files, or choose another --out")
    require_enough(start.text, progress.settings.length)
    if not files:
        progress.book = start.text  # the reader edits the chapters, and an upgrade replaces them
    return start


def _with_files(progress: Progress, files: Sequence[TextFile]) -> Start:
    as_saved = b"".join(each.content for each in files)  # what a run that began in format 1 trains on, UTF-8 or not
    return Start(progress, as_saved if sha256(as_saved) == progress.text_sha256 else text_of(files))


def _with_the_book(progress: Progress) -> Start:
    text = progress.book or book_text()
    if progress.text_sha256 != FORMAT_1_BOOK_SHA256 or sha256(text) == progress.text_sha256:
        return Start(progress, text)
    progress.text_sha256 = sha256(text)
    has_steps_left = progress.done < progress.settings.steps
    if has_steps_left:
        progress.best_step, progress.best_weights = None, {}  # a loss on one text is no mark for another
    return Start(progress, text, has_new_text=has_steps_left)
