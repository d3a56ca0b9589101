"""Writing files so that a failure leaves the old ones whole: beside their place first, and then renamed into it."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is of type {type(path).__name__}; expected a str or a Path")
    # As a shell does. `Path.expanduser` would take `./~` for the home folder too, and raise for a name like `~notes`.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _target(path: StrPath) -> Path:
    return Path(os.path.realpath(as_path(path)))  # so that a link is written through, and not replaced


def _draft_stem(path: Path) -> str:
    return f".{path.name[:50]}"  # a name is limited to 255 bytes, and a character can take four


def drafts_of(path: Path) -> list[Path]:
    """Those that a killed process has left behind, unless one is still writing."""
    target = _target(path)
    return list(target.parent.glob(f"{glob.escape(_draft_stem(target))}.*.draft"))


@contextlib.contextmanager
def _draft_for(path: StrPath) -> Iterator[Path]:
    target = _target(path)
    if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
        raise OSError(f"{path} is a folder or a device; expected the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{_draft_stem(target)}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _synced(draft: Path, path: StrPath) -> Iterator[BinaryIO]:
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides a full disk's error
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error


@contextlib.contextmanager
def drafted(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended, and all of it is on the disk."""
    with _draft_for(path) as draft, _synced(draft, path) as file:
        yield file


def write_files(texts: Mapping[Path, str]) -> None:
    """No file is replaced until all have been written."""
    with contextlib.ExitStack() as renames:
        for path, text in texts.items():
            with _synced(renames.enter_context(_draft_for(path)), path) as file:
                file.write(text.encode())
