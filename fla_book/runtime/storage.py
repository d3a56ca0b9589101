"""PyTorch's files of tensors: written so that a failure leaves the old file whole, and read without running code."""

import os
import pickle
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch

ZIP_START = b"PK\x03\x04"
StrPath = str | os.PathLike[str]


def save_atomically(contents: Any, path: StrPath) -> None:
    """Write a draft beside the file, and rename it into place only when all of it is on the disk."""
    target = Path(path).resolve()  # so that a link is written through, and not replaced
    if target.exists() and not target.is_file():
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


def load_safely(path: StrPath) -> Any:
    """The file's tensors and plain values, on the CPU. Raises `ValueError` for a file that is not a whole one."""
    with Path(path).open("rb") as file:
        start = file.read(24)
    if not start:
        raise ValueError(f"{path} is empty; expected a file written by torch.save")
    if start[8:10] == b'{"':
        raise ValueError(f"{path} is a safetensors file; expected a .pth file, as written by torch.save")
    if not start.startswith(ZIP_START):
        raise ValueError(f"{path} begins with {start!r}; expected a zip file, as written by torch.save")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated: it ends after {Path(path).stat().st_size:,} bytes, before its index")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can make the readers raise almost anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ValueError(f"{path} holds Python objects, which are not safe to load; expected tensors") from error
        raise ValueError(f"{path} is damaged or truncated, or was not written by torch.save") from error
