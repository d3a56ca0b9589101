"""Reads and writes weights in the files that they come in: torch's or safetensors, shards, or a hub's folder."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fla_book.runtime.drafts import StrPath, as_path, drafted
from fla_book.runtime.storage import LFS_POINTER, LFS_POINTER_START, ZIP_START, load_safely, save_atomically

INDEX_SUFFIX = ".index.json"
# What transformers writes into a model's folder, in the order in which it looks for them.
WEIGHTS_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ONE_OF_SEVERAL_SHARDS = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.(safetensors|bin)$")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
LENGTH_BYTES = 8  # a safetensors file begins with the length of its header, which is a JSON object


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    import safetensors.torch  # here, so that the operators do not need it

    try:
        mapped = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    return {name: each.clone() for name, each in mapped.items()}  # or a change to the file would change the weights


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
            return _read_safetensors(path)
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
    if ONE_OF_SEVERAL_SHARDS.search(path.name):
        raise ValueError(f"{path} is one shard of a model; name its folder")
    if HUB_NAME.fullmatch(path.as_posix()) and not path.parent.exists():
        download = f"`hf download {path} --local-dir FOLDER`"
        raise FileNotFoundError(f"No such file or directory: '{path}'. If it is on the hub, first run {download}")
    if path.is_dir():
        found = next(filter(_is_there, (path / name for name in WEIGHTS_IN_A_FOLDER)), None)
        if found is None:
            raise ValueError(f"{path} is a folder with none of {', '.join(WEIGHTS_IN_A_FOLDER)}; name a file in it")
        path = found
    return _read_shards(path) if path.name.endswith(INDEX_SUFFIX) else _read_file(path)


def write_checkpoint(weights: dict[str, Tensor], path: StrPath) -> None:
    """As safetensors if the name ends so, and else in torch's format. A failure leaves the old file whole."""
    if as_path(path).suffix != ".safetensors":
        save_atomically(weights, path)
        return
    import safetensors.torch

    # Copies, since the format has no strides, and refuses tied weights.
    copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in weights.items()}
    with drafted(path) as file:
        file.write(safetensors.torch.save(copies))


def read_config(path: StrPath) -> dict[str, Any]:
    """The config.json in this folder, or beside this file. It is empty if there is none."""
    path = as_path(path)
    config = (path if path.is_dir() else path.parent) / "config.json"
    return _read_json(config) if _is_there(config) else {}
