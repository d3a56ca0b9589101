"""Checks of shapes, dtypes and options. Each error names the argument, what it was and what was expected."""

import math
import numbers
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)
COPYABLE = (*FLOATS, *INDICES, torch.int16, torch.int8, torch.uint8, torch.bool)
LARGEST_SIZE = 2**48  # beyond any tensor, and safely short of overflowing a kernel's 64-bit sums


def _one_of(options: Collection[object]) -> str:
    *others, last = [repr(option) for option in options]
    return f"{', '.join(others)} or {last}" if others else last


def _require_plain_type(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a tensor")
    if type(value).__name__ == "DTensor":
        raise TypeError(
            f"{name} is a DTensor; expected a plain tensor. Under fully_shard, make this call inside the forward of "
            "the sharded module that owns it. For a tensor-parallel shard, pass its to_local()"
        )


def require_tensor(
    name: str,
    value: Any,
    *layouts: str,
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """`layouts` are the accepted shapes, such as "B T H", "B S ..." or "... D". With none, any shape will do."""
    if type(value) is not Tensor:
        _require_plain_type(name, value)
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {_one_of(dtypes)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, like the other tensors")
    for layout in layouts:
        spaces = layout.count(" ")
        if value.ndim >= spaces if "..." in layout else value.ndim == spaces + 1:
            return
    if layouts:
        expected = " or ".join(f"[{layout.replace(' ', ', ')}]" for layout in layouts)
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {expected}")


def require_shape(
    name: str, value: Any, shape: Sequence[int], reason: str, device: torch.device, also: Sequence[int] | None = None
) -> None:
    """A floating tensor of exactly this shape, or of the shape `also`. `reason` ends the message, as in "like x"."""
    # A step of decoding makes many of these checks, so the usual case is settled with no further call.
    is_dense = type(value) is Tensor and not value.is_nested and value.layout == torch.strided
    if is_dense and value.shape == shape and value.dtype in FLOATS and value.device == device:
        return
    require_tensor(name, value, device=device)
    if value.shape != tuple(also if also is not None and value.ndim == len(also) else shape):
        expected = f"{list(shape)}" if also is None else f"{list(shape)} or {list(also)}"
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {expected}, {reason}")


def require_choice(name: str, value: object, options: Collection[object]) -> None:
    if not isinstance(value, str | torch.dtype | None) or value not in options:
        raise ValueError(f"{name} is {value!r}; expected {_one_of(options)}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def require_flags(flags: Any) -> None:
    """A `NamedTuple` of flags, whose fields have the arguments' names."""
    for flag in flags:
        if flag is not True and flag is not False:
            for name, value in flags._asdict().items():
                require_flag(name, value)


def _is_known(condition: bool) -> bool:
    """False for a condition on a size that `torch.compile` cannot know until the code runs."""
    return (
        torch.fx.experimental.symbolic_shapes.guard_or_false(condition) if torch.compiler.is_compiling() else condition
    )


def require_integer(name: str, value: Any, *, at_least: int, at_most: int = LARGEST_SIZE) -> int:
    """Returns the value, as a Python integer if it was one of NumPy's."""
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a Python or NumPy integer")
    size: Any = value if isinstance(value, int | torch.SymInt) else int(value)
    if _is_known(size < at_least):
        raise ValueError(f"{name} is {size}; expected at least {at_least}")
    if _is_known(size > at_most):
        raise ValueError(f"{name} is {size}; expected at most {at_most}")
    return size


def require_number(name: str, value: Any, *, at_least: float = -math.inf, at_most: float = math.inf) -> float:
    """Returns the value, which must be finite, as a Python float."""
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a number")
    if isinstance(value, int) and not -sys.float_info.max < value < sys.float_info.max:
        raise ValueError(f"{name} is too large for a float; expected a finite number")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number")
    if number < at_least:
        raise ValueError(f"{name} is {value}; expected at least {at_least}")
    if number > at_most:
        raise ValueError(f"{name} is {value}; expected at most {at_most}")
    return number


def require_cu_seqlens(cu_seqlens: Tensor, device: torch.device | None = None) -> None:
    require_tensor("cu_seqlens", cu_seqlens, "N+1", dtypes=INDICES, device=device)
    if cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens is empty; expected N + 1 bounds for N sequences, the first being 0")


def require_sequences(name: str, value: Tensor, cu_seqlens: Tensor | None) -> None:
    """A scalar or a vector for each token and head, in a batch of rows or packed into one."""
    require_tensor(name, value, "B T H", "B T H D")
    if cu_seqlens is not None:
        require_cu_seqlens(cu_seqlens, value.device)
        if value.shape[0] != 1:
            raise ValueError(f"{name} has a batch of {value.shape[0]}; expected 1, as cu_seqlens is given")
