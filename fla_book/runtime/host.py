"""Small steps that the host takes before a launch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fla_book.runtime.stand_ins import tl

# Few, so that even the small inputs of the interpreter give each program several tiles.
INTERPRETED_SMS = 1
# An H100's, so that the interpreter runs the tiles that were tuned.
INTERPRETED_ARCHITECTURE = "sm90"


def cdiv(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return (size + tile - 1) // tile


def next_power_of_2(size: int) -> int:
    """For a tile's side. When `torch.compile` traces, nothing is launched, and looking at a size would fix it."""
    return 1 if isinstance(size, torch.SymInt) or size < 1 else 1 << (size - 1).bit_length()


def accumulator(*dtypes: torch.dtype) -> tl.dtype:
    """The Triton type to compute in: float32, unless one of `dtypes` is float64."""
    return tl.float64 if torch.float64 in dtypes else tl.float32


def accumulator_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """`accumulator`, as a dtype of PyTorch's."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


@functools.cache
def _count_sms(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def count_sms(tensor: torch.Tensor) -> int:
    """How many streaming multiprocessors (SMs) the tensor's GPU has."""
    return _count_sms(tensor.get_device()) if tensor.is_cuda else INTERPRETED_SMS


@functools.cache
def _architecture(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return gpu.gcnArchName.partition(":")[0]  # its features follow, as in "gfx942:sramecc+:xnack-"
    return f"sm{gpu.major}{gpu.minor}"


def architecture(tensor: torch.Tensor) -> str:
    """The design of the tensor's GPU, such as "sm90" or "gfx942"."""
    return _architecture(tensor.get_device()) if tensor.is_cuda else INTERPRETED_ARCHITECTURE


def allocate(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
    """Room for an optional result. A dtype of None gives an empty tensor, as an operator cannot return None."""
    # torch is quickest over a plain tuple that is passed by name.
    return like.new_empty(0) if dtype is None else like.new_empty(size=tuple(shape), dtype=dtype)


def allocate_gradients(tensors: Sequence[Any], wanted: Sequence[bool]) -> list[torch.Tensor]:
    """Room for the gradient of each tensor, which is empty unless it is wanted. All but the first may be None."""
    present = [tensors[0] if each is None else each for each in tensors]
    return [each.new_empty(tuple(each.shape) if wants else 0) for each, wants in zip(present, wanted, strict=True)]


def unless_empty(*tensors: torch.Tensor) -> list[torch.Tensor | None]:
    """For a kernel that skips a result whose pointer is None."""
    return [tensor if tensor.numel() else None for tensor in tensors]


def in_dtype_of(like: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Comparing the dtypes takes a fraction of the time of a `to` that does nothing."""
    dtype = like.dtype
    return [each if each.dtype == dtype else each.to(dtype) for each in tensors]


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def all_contiguous(tensors: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    return tuple([None if each is None else each.contiguous() for each in tensors])
