"""Checking that every rank of a group made the same call.

A collective whose ranks bring different sizes hangs or crashes. So the ranks first swap notes of one fixed size.
"""

import itertools
import zlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fla_book.runtime.arguments import INDICES
from fla_book.runtime.kernel import has_data, is_traced
from fla_book.runtime.ranks import gather_ranks
from fla_book.runtime.registration import operator
from fla_book.runtime.streams import without_waiting

NOTE_BYTES = 2048


class Description(NamedTuple):
    """A call's arguments, one to a line. The sizes and then the numbers fill the text, since a trace may vary them."""

    text: str
    sizes: list[int]
    numbers: list[float]
    group: str


def _is_dense(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.layout == torch.strided and type(tensor).__name__ != "DTensor"


def _is_in_place(name: str, tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device or (name == "cu_seqlens" and tensor.is_cpu)


def _describe_tensor(name: str, tensor: Tensor, device: torch.device) -> str:
    where = "" if _is_in_place(name, tensor, device) else f" on {tensor.device}"
    wants = " that wants a gradient" if torch.is_grad_enabled() and tensor.requires_grad else ""
    return f"{name} as a [{', '.join(['%d'] * tensor.ndim)}] tensor of {tensor.dtype}{where}{wants}"


def _describe(arguments: Mapping[str, Any], device: torch.device, group: str) -> Description:
    """It must tell apart any two calls of which only one would pass its checks."""
    of_tensors, of_others, sizes, numbers = [], [], [], []
    for name, value in arguments.items():
        if isinstance(value, Tensor) and _is_dense(value):
            of_tensors.append(_describe_tensor(name, value, device))
            sizes += list(value.shape)
            continue
        has_parts = isinstance(value, tuple | list)
        for index, each in enumerate(value if has_parts else [value]):
            label = f"{name}[{index}]" if has_parts else name
            if each is None or isinstance(each, bool | str):
                of_others.append(f"{label}={each!r}".replace("%", "%%"))
            elif isinstance(each, int | float | Real):
                of_others.append(f"{label}=%d" if isinstance(each, int | Integral) else f"{label}=%r")
                numbers.append(float(each))
            else:
                of_others.append(f"{label} of type {type(each).__name__}")
    return Description("\n".join(of_tensors + of_others), sizes, numbers, group)


def _device_of(values: Iterable[Any]) -> torch.device:
    """The first tensor's, unless that was left behind on the CPU, where the group may not reach the other ranks."""
    devices = [each.device for each in values if isinstance(each, Tensor)]
    gpus = [each for each in devices if each.type == "cuda"]
    return (gpus or devices or [torch.device("cpu")])[0]


def _is_captured(like: Tensor) -> bool:
    return like.is_cuda and has_data(like) and torch.cuda.is_current_stream_capturing()


def _swap_notes(text: str, device: torch.device, group: str) -> list[bytes]:
    """Every rank's note."""
    note = bytearray(text.encode()[:NOTE_BYTES].ljust(NOTE_BYTES))
    with without_waiting(device):
        notes = gather_ranks(torch.frombuffer(note, dtype=torch.uint8).to(device), group).cpu()
    return [each.tobytes() for each in notes.numpy()]


def _lines(note: bytes) -> list[str]:
    return note.decode(errors="replace").rstrip().split("\n")


def _require_equal(notes: list[bytes]) -> None:
    for rank, note in enumerate(notes):
        if note == notes[0]:
            continue
        for first, other in itertools.zip_longest(_lines(notes[0]), _lines(note), fillvalue="nothing more"):
            if first != other:
                raise ValueError(
                    f"process_group has ranks whose calls differ: rank 0 passes {first}, and rank {rank} passes "
                    f"{other}; expected equal slices, and otherwise the same call"
                )


@operator
def compare_calls(like: Tensor, cu_seqlens: Tensor | None, description: Description) -> Tensor:
    """Returns a copy of the bounds on the host, which is empty if there are none."""
    is_captured = _is_captured(like)
    if is_captured and cu_seqlens is not None:
        raise ValueError("cu_seqlens is given with process_group in a CUDA graph; expected at most one of the two")
    bounds = torch.empty(0, device="cpu") if cu_seqlens is None else cu_seqlens.to("cpu", copy=True).contiguous()
    if is_traced(like) or is_captured or not has_data(like):
        return bounds
    text = description.text % (*description.sizes, *description.numbers)
    if cu_seqlens is not None:
        text += f"\ncu_seqlens with the checksum {zlib.crc32(bounds.numpy().tobytes()):08x}"
    _require_equal(_swap_notes(text, like.device, description.group))
    return bounds


# Without bounds nothing uses its result, and `torch.compile` would drop it.
compare_calls.registered.register_effect(torch.library.EffectType.ORDERED)


def require_same_call(name: str, arguments: Mapping[str, Any], tokens: Any, group: str) -> Tensor:
    """Raise on every rank unless all passed the same shapes, dtypes, options and `cu_seqlens`.

    It takes arguments that have not been checked. After it, a check that fails on one rank fails on all.
    Returns `cu_seqlens` on the host, if those are fit to be read.
    """
    bounds, device = arguments["cu_seqlens"], _device_of([tokens, *arguments.values()])
    is_reachable = isinstance(bounds, Tensor) and _is_dense(bounds) and _is_in_place("cu_seqlens", bounds, device)
    is_readable = is_reachable and bounds.dtype in INDICES and bounds.ndim == 1
    description = _describe({**arguments, "the function": name}, device, group)
    return compare_calls(torch.empty(0, device=device), bounds if is_readable else None, description)


def tell_other_ranks(error: Exception, process_group: Any, arguments: Iterable[Any]) -> None:
    """For a call that is refused before `require_same_call`. The others wait there for a note, and then raise."""
    if torch.compiler.is_compiling() or not isinstance(process_group, dist.ProcessGroup):
        return
    like = torch.empty(0, device=_device_of(arguments))
    if has_data(like) and not _is_captured(like):
        _swap_notes(f"a call that it refused ({error})", like.device, process_group.group_name)
