"""PyTorch's files of tensors: written so that a failure leaves the old file whole, and read without running code."""

import os
import pickle
import zipfile
from typing import Any, BinaryIO

import torch

from fla_book.runtime.drafts import StrPath, as_path, drafted
from fla_book.runtime.memory import is_out_of_memory

ZIP_START = b"PK\x03\x04"
ZIP_END = b"PK\x05\x06"  # begins the last record, which only a comment may follow
END_RECORD_BYTES = 22
LONGEST_COMMENT = 65535
FOLDER_ATTRIBUTE = 0x10
LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"
LFS_POINTER = "a Git LFS pointer, which stands in for the real file; fetch that with `git lfs pull`"


def save_atomically(contents: Any, path: StrPath) -> None:
    with drafted(path) as file:
        torch.save(contents, file)


def _has_its_end(file: BinaryIO) -> bool:
    """`zipfile.is_zipfile` will not do: in newer Pythons it also refuses a whole file whose index is damaged."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - END_RECORD_BYTES - LONGEST_COMMENT, 0))
    tail = file.read()
    return 0 <= tail.find(ZIP_END) <= len(tail) - END_RECORD_BYTES


def _fault_in(file: BinaryIO) -> str | None:
    if not _has_its_end(file):
        return f"truncated: it ends after {file.seek(0, os.SEEK_END):,} bytes, before its index"
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():  # torch would not read such an entry, and would leave its tensor unfilled
            if entry.file_size and entry.external_attr & FOLDER_ATTRIBUTE:
                return f"damaged: its entry {entry.filename} is marked as a folder"
        # torch does not look at the checksums, and can be told to write none.
        has_checksums = len({entry.CRC for entry in archive.infolist()}) > 1
        damaged = archive.testzip() if has_checksums else None
    return damaged and f"damaged: its entry {damaged} does not match its checksum"


def _require_whole(file: BinaryIO, path: StrPath) -> None:
    start = file.read(len(LFS_POINTER_START))
    if not start:
        raise ValueError(f"{path} is empty; expected a file written by torch.save")
    if start == LFS_POINTER_START:
        raise ValueError(f"{path} is {LFS_POINTER}")
    if not start.startswith(ZIP_START):
        expected = "the zip format that torch.save writes by default"
        raise ValueError(f"{path} begins with {start[:24]!r}; expected {expected}")
    if not file.seekable():
        raise ValueError(f"{path} is a pipe; expected a file")
    try:
        fault = _fault_in(file)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if fault:
        raise ValueError(f"{path} is {fault}")


def load_safely(path: StrPath) -> Any:
    """The file's tensors and plain values, on the CPU. Raises `ValueError` for a file that is not a whole one."""
    with as_path(path).open("rb") as file:
        _require_whole(file, path)
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)  # mmap would misread a compressed file
        except Exception as error:  # a foreign file can make the readers raise almost anything
            if is_out_of_memory(error):
                raise
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise ValueError(f"{path} holds Python objects, which are unsafe to load; expected tensors") from error
            raise ValueError(f"{path} is damaged, or was not written by torch.save") from error
