# Extracted from chapters/6_models/06_checkpoints.py. Edit there, and run `fla-book extract`.
"""Finding a model, or a tuned state, in what a file holds."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fla_book.ops.rwkv7.block import State, usual_inner_widths
from fla_book.ops.rwkv7.flas_layout import FLAS_EMBEDDING, from_flas_layout
from fla_book.runtime import FLOATS, StrPath, accumulator_dtype, matmul_dtype
from fla_book.runtime.checkpoint_files import read_checkpoint, read_config
from fla_book.runtime.drafts import as_path
from fla_book.runtime.weights import is_sharded, without_wrappers

TIME_STATE = "blocks.{}.att.time_state"


def with_stacked_time_state(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    others = {name: each for name, each in weights.items() if not name.endswith(".time_state")}
    layers: list[Tensor] = []
    for name in map(TIME_STATE.format, range(len(weights) - len(others))):
        if name not in weights:
            raise ValueError(f"it lacks {name}")
        layers.append(weights[name])
        if layers[-1].ndim != 3 or layers[-1].shape != layers[0].shape:
            raise ValueError(f"{name} has shape {list(layers[-1].shape)}; expected [H, V, K], alike in every layer")
    return others | {"time_state": torch.stack(layers)} if layers else others


def with_time_state_by_layer(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    others = {name: each for name, each in weights.items() if name != "time_state"}
    return others | {TIME_STATE.format(layer): each.clone() for layer, each in enumerate(weights.get("time_state", ()))}


def state_from(time_state: Tensor, N: int) -> State:
    """The state from which N sequences start. Its gradient flows back to `time_state`, summed over them."""
    _, H, V, K = time_state.shape
    cache = time_state.new_zeros(N, H * K, dtype=matmul_dtype(time_state))
    return [(cache, S.mT.expand(N, H, K, V), cache) for S in time_state.to(accumulator_dtype(time_state.dtype))]


TRAINERS_ENTRIES = "state_dict", "model_state_dict", "model", "module"


def entry_of_weights(contents: Any) -> Mapping[Any, Any]:
    if not isinstance(contents, Mapping):
        raise ValueError(f"it holds a {type(contents).__name__}; expected a dictionary of weights")
    if {"text_sha256", "optimiser"} <= contents.keys():
        raise ValueError("it is a run's training.pt, which is for resuming; expected the model.pth beside it")
    entries = [contents[name] for name in TRAINERS_ENTRIES if isinstance(contents.get(name), Mapping)]
    return entries[0] if entries else contents


def without_prefix(weights: dict[str, Tensor], landmark: str) -> dict[str, Tensor]:
    """The prefix is whatever stands before the name `landmark`."""
    prefixes = sorted(name.removesuffix(landmark) for name in weights if f".{name}".endswith(f".{landmark}"))
    if len(prefixes) > 1:
        raise ValueError(f"it has both {prefixes[0]}{landmark} and {prefixes[1]}{landmark}; expected one model")
    prefix = prefixes[0] if prefixes else ""
    if strays := [name for name in weights if not name.startswith(prefix)]:
        raise ValueError(f"it has {strays[0]}, which is outside the model {prefix.rstrip('.')!r}")
    return {name.removeprefix(prefix): each for name, each in weights.items()}


def named_tensors(contents: Any) -> dict[str, Tensor]:
    entries = entry_of_weights(contents)
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"its entry {name!r} is of type {type(value).__name__}; expected only weights")
        if value.dtype not in FLOATS or value.layout != torch.strided or value.is_meta:
            raise ValueError(f"{name} is a {value.dtype} tensor, or has no plain data; expected dense floating weights")
    weights = {without_wrappers(str(name)): entries[name] for name in entries}
    if len(weights) < len(entries):
        raise ValueError("it has some weights twice, with and without a wrapper's prefix")
    return weights


def official_weights(contents: Any, path: StrPath) -> dict[str, Tensor]:
    weights = named_tensors(contents)
    if weights and all(name.endswith(".time_state") for name in weights):
        raise ValueError("it holds only a tuned state, which goes with the checkpoint that it was tuned for")
    if any(name.endswith(FLAS_EMBEDDING) for name in weights):
        weights = from_flas_layout(without_prefix(weights, FLAS_EMBEDDING), read_config(path))
    return with_stacked_time_state(without_prefix(weights, "emb.weight"))


def read_time_state(path: StrPath) -> Tensor:
    contents = read_checkpoint(path)
    try:
        weights = with_stacked_time_state(without_prefix(named_tensors(contents), TIME_STATE.format(0)))
        if "time_state" not in weights:
            raise ValueError(f"it has no {TIME_STATE.format(0)}")
        if others := weights.keys() - {"time_state"}:
            raise ValueError(f"it also has {min(others)}. If it is a whole model, open it as a checkpoint")
    except ValueError as error:
        raise ValueError(f"{path} is not a tuned state: {error}") from error
    return weights["time_state"]


def require_only_a_state(path: StrPath) -> None:
    """Before writing a state there. An empty file has nothing to lose."""
    file = as_path(path)
    if file.is_file() and file.stat().st_size:
        try:
            read_time_state(file)
        except ValueError as error:
            remedy = "If it holds a model, which the state would replace, use save. Otherwise choose another name"
            raise ValueError(f"{path} is not a tuned state. {remedy}") from error


def without_unused(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in weights.items() if not re.fullmatch(r"blocks\.0\.att\.v[012]", name)}


def with_unused(weights: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """A model's `state_dict()` as a `.pth` file holds it. `rank` is its `inner_widths.v`."""
    like = weights["blocks.0.att.w0"]
    D = like.shape[-1]
    shapes = {"v0": (1, 1, D), "v1": (D, rank), "v2": (rank, D)}
    return {**weights, **{f"blocks.0.att.{name}": like.new_zeros(shape) for name, shape in shapes.items()}}


def sizes_of(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    def shape(name: str) -> torch.Size:
        if name not in weights:
            raise ValueError(f"it has no {name}")
        if weights[name].ndim != 2:
            raise ValueError(f"{name} has shape {list(weights[name].shape)}; expected a matrix")
        return weights[name].shape

    if any("time_decay" in name for name in weights):
        raise ValueError("it has time_decay weights, so it is for an earlier version of RWKV")
    (V, D), (_, K) = shape("emb.weight"), shape("blocks.0.att.r_k")
    layers = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    w, a, g = (shape(f"blocks.0.att.{name}1")[1] for name in "wag")
    if layers > 1:
        v = shape("blocks.1.att.v1")[1]
    else:
        v = shape("blocks.0.att.v1")[1] if "blocks.0.att.v1" in weights else usual_inner_widths(D).v
    inner = w, a, v, g, shape("blocks.0.ffn.key.weight")[0]
    return {"vocab_size": V, "width": D, "layers": layers, "head_size": K, "inner_widths": inner}


def fitted(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shapes = {name: each.shape for name, each in expected.items()}
    for fault, names in [("lacks", shapes.keys() - weights), ("has the unknown", weights.keys() - shapes)]:
        if names:
            raise ValueError(f"it {fault} {min(names)}" + (f", and {len(names) - 1} more" if len(names) > 1 else ""))
    for name, shape in shapes.items():
        if weights[name].shape not in (shape, shape[2:] or shape):
            raise ValueError(f"{name} has shape {list(weights[name].shape)}; expected {list(shape)}")
    return {name: weights[name].reshape(shape) for name, shape in shapes.items()}


def model_and_weights(kind: Any, weights: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    with torch.device("meta"):
        empty = kind(**sizes_of(weights))
        if "time_state" in weights:
            empty.add_time_state()
    return empty, fitted(without_unused(weights), empty.state_dict())


def made_whole(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        without_wrappers(name): (each.full_tensor() if is_sharded(each) else each).detach().cpu()
        for name, each in weights.items()
    }


def is_the_writer(model: nn.Module) -> bool:
    return not any(map(is_sharded, model.state_dict().values())) or torch.distributed.get_rank() == 0
