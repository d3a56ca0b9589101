"""Reads weights from the files that they come in: torch's or safetensors, whole or in shards, or a hub's folder."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from fla_book.runtime.drafts import StrPath, as_path
from fla_book.runtime.storage import LFS_POINTER, LFS_POINTER_START, ZIP_START, load_safely

INDEX_SUFFIX = ".index.json"
# What transformers writes into a model's folder, in the order in which it looks for them.
WEIGHTS_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
LENGTH_BYTES = 8  # a safetensors file begins with the length of its header, which is a JSON object
SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Entry(NamedTuple):
    """A tensor of a safetensors file. Its offsets count from the end of the header."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int


def _entries(header: bytes, path: Path) -> list[_Entry]:
    try:
        entries = [
            _Entry(name, str(fields["dtype"]), list(fields["shape"]), *fields["data_offsets"])
            for name, fields in json.loads(header.decode()).items()
            if name != "__metadata__"
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its safetensors header cannot be read") from error
    for name, dtype, shape, start, end in entries:
        if dtype not in SAFETENSORS_DTYPES:
            raise ValueError(f"{path} has {name} in {dtype}; expected one of {', '.join(SAFETENSORS_DTYPES)}")
        are_counts = all(type(each) is int and each >= 0 for each in (*shape, start, end))
        if not are_counts or end - start != math.prod(shape) * SAFETENSORS_DTYPES[dtype].itemsize:
            raise ValueError(f"{path} is damaged: the shape of {name} does not match its offsets")
    return sorted(entries, key=lambda each: (each.start, each.end))


def _read_safetensors(file: BinaryIO, path: Path) -> dict[str, Tensor]:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
    if LENGTH_BYTES + header_bytes > size:
        raise ValueError(f"{path} is truncated: it ends after {size:,} bytes, within its safetensors header")
    entries = _entries(file.read(header_bytes), path)
    bounds = [0, *(each.end for each in entries)]
    if (expected := file.tell() + bounds[-1]) > size:
        raise ValueError(f"{path} is truncated: it ends after {size:,} of its {expected:,} bytes")
    if expected < size or [each.start for each in entries] != bounds[:-1]:
        raise ValueError(f"{path} is damaged: its tensors do not lie end to end, up to the end of the file")

    tensors = {
        each.name: torch.empty(each.shape, dtype=SAFETENSORS_DTYPES[each.dtype], device="cpu") for each in entries
    }
    for tensor in tensors.values():
        if file.readinto(tensor.view(-1).view(torch.uint8).numpy()) != tensor.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"{path} was cut short while it was being read")
    return tensors


def _is_there(path: Path) -> bool:
    """A folder in the hub's cache holds only links, which lead nowhere once it has been copied or moved."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
    return path.exists()


def _read_file(path: Path) -> Any:
    """Its first bytes say which format it has, whatever it is called."""
    if _is_there(path) and path.is_file():
        with path.open("rb") as file:
            start = file.read(LENGTH_BYTES + 1)
            if start[LENGTH_BYTES:] == b"{" and not start.startswith(ZIP_START):
                return _read_safetensors(file, path)
    # Trainers often keep their settings in a Namespace, which only holds values.
    is_allowed = argparse.Namespace in torch.serialization.get_safe_globals()  # then it must stay so afterwards
    with torch.serialization.safe_globals([] if is_allowed else [argparse.Namespace]):
        return load_safely(path)


def _read_json(path: Path) -> dict[str, Any]:
    saved = path.read_bytes()
    if saved.startswith(LFS_POINTER_START):
        raise ValueError(f"{path} is {LFS_POINTER}")
    try:
        contents = json.loads(saved.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON in UTF-8: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}; expected a JSON object")
    return contents


def _read_shards(index: Path) -> dict[str, Any]:
    homes = _read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(each, str) for each in homes.values()):
        raise ValueError(f"{index} has no weight_map; expected one that gives each weight's file")
    shards = sorted(set(homes.values()))
    for shard in shards:
        if Path(shard).name != shard or not _is_there(index.parent / shard):
            raise ValueError(f"{index} names the shard {shard}, which is not beside it")
    weights = {}
    for shard in shards:
        contents = _read_file(index.parent / shard)
        for name in (name for name, home in homes.items() if home == shard):
            if not isinstance(contents, dict) or name not in contents:
                raise ValueError(f"{index.parent / shard} lacks {name}, which {index.name} says that it has")
            weights[name] = contents[name]
    return weights


def read_checkpoint(path: StrPath) -> Any:
    """What a file holds, or the shards of an index, or the weights in a model's folder. It is all put on the CPU."""
    path = as_path(path)
    if path.is_dir():
        found = next(filter(_is_there, (path / name for name in WEIGHTS_IN_A_FOLDER)), None)
        if found is None:
            raise ValueError(f"{path} is a folder with none of {', '.join(WEIGHTS_IN_A_FOLDER)}; name a file in it")
        path = found
    return _read_shards(path) if path.name.endswith(INDEX_SUFFIX) else _read_file(path)


def read_config(path: StrPath) -> dict[str, Any]:
    """The config.json in this folder, or beside this file. It is empty if there is none."""
    path = as_path(path)
    config = (path if path.is_dir() else path.parent) / "config.json"
    return _read_json(config) if _is_there(config) else {}
