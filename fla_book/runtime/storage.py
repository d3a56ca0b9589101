"""PyTorch's files of tensors: written so that a failure leaves the old file whole, and read without running code."""

import os
import pickle
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

ZIP_START = b"PK\x03\x04"
StrPath = str | os.PathLike[str]


def save_atomically(contents: Any, path: StrPath) -> None:
    """Write a draft beside the file, and rename it into place only when all of it is on the disk."""
    target = Path(path).expanduser().resolve()  # so that a link is written through, and not replaced
    if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
        raise OSError(f"{path} is a folder or a device; expected the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with draft.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides a full disk's error
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _require_whole(file: BinaryIO, path: StrPath) -> None:
    start = file.read(24)
    if not start:
        raise ValueError(f"{path} is empty; expected a file written by torch.save")
    if start[8:10] == b'{"':
        raise ValueError(f"{path} is a safetensors file; expected a .pth file, as written by torch.save")
    if not start.startswith(ZIP_START):
        raise ValueError(f"{path} begins with {start!r}; expected the zip format that torch.save writes by default")
    if not file.seekable():
        raise ValueError(f"{path} is a pipe; expected a file")
    if not zipfile.is_zipfile(file):
        raise ValueError(f"{path} is truncated: it ends after {file.seek(0, os.SEEK_END):,} bytes, before its index")
    try:
        with zipfile.ZipFile(file) as archive:  # torch does not look at the checksums, and can be told to write none
            has_checksums = len({entry.CRC for entry in archive.infolist()}) > 1
            damaged = archive.testzip() if has_checksums else None
    except Exception as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if damaged:
        raise ValueError(f"{path} is damaged: its entry {damaged} does not match its checksum")


def load_safely(path: StrPath) -> Any:
    """The file's tensors and plain values, on the CPU. Raises `ValueError` for a file that is not a whole one."""
    with Path(path).expanduser().open("rb") as file:
        _require_whole(file, path)
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)  # mmap would misread a compressed file
        except MemoryError:
            raise
        except Exception as error:  # a foreign file can make the readers raise almost anything
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise ValueError(f"{path} holds Python objects, which are unsafe to load; expected tensors") from error
            raise ValueError(f"{path} is damaged, or was not written by torch.save") from error
