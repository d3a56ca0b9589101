"""Checks of what bounds, labels and indices hold. Reading a GPU tensor stalls the host, so most run only on the CPU."""

import itertools
import operator
import os

import torch
from torch import Tensor

from fla_book.runtime.kernel import has_data

_debugging = os.environ.get("FLA_BOOK_DEBUG", "0") not in ("", "0")


def set_debug(enabled: bool) -> None:
    """Check the contents of GPU tensors too, as is always done for CPU tensors.

    Every call then waits for the GPU, except while a CUDA graph is captured, when nothing is checked.
    Setting the environment variable `FLA_BOOK_DEBUG=1` turns this on from the start.

    Args:
        enabled: Whether bad contents, such as falling `cu_seqlens` or a label out of range, raise `ValueError`
            on a GPU.
    """
    global _debugging
    _debugging = enabled


def read_lengths(cu_seqlens: Tensor, *, total: int | None = None, longest: int | None = None) -> list[int]:
    """The sequences' lengths, checked. This waits for the GPU."""
    if cu_seqlens.is_meta:
        raise ValueError("cu_seqlens is a meta tensor; expected real bounds, since the result's shape depends on them")
    bounds = cu_seqlens.tolist()
    lengths = list(map(operator.sub, bounds[1:], bounds))
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens starts at {bounds[0]}; expected 0")
    if min(lengths, default=0) < 0:
        n = lengths.index(min(lengths))
        raise ValueError(f"cu_seqlens falls from {bounds[n]} to {bounds[n + 1]} at index {n + 1}; expected no fall")
    if total is not None and bounds[-1] > total:
        raise ValueError(f"cu_seqlens ends at {bounds[-1]}; expected at most {total}, the number of tokens")
    if longest is not None and max(lengths, default=0) > longest:
        raise ValueError(f"cu_seqlens has a sequence of {max(lengths)} tokens; expected at most the padded {longest}")
    return lengths


def may_read(tensor: Tensor) -> bool:
    """Whether to check its contents: it is not on a CUDA device, or debugging is on."""
    return has_data(tensor) and (not tensor.is_cuda or (_debugging and not torch.cuda.is_current_stream_capturing()))


def check_labels(target: Tensor, classes: int, ignore_index: int) -> None:
    if may_read(target):
        labels = target.long()
        stray = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
        if len(stray):
            expected = f"labels from 0 to {classes - 1}, or the ignore_index {ignore_index}"
            raise ValueError(f"target holds {int(stray[0])}; expected {expected}")


def check_indices(name: str, indices: Tensor, rows: int) -> None:
    """Each is a row of a pool that no other has, or is negative."""
    if may_read(indices):
        used = sorted(index for index in indices.tolist() if index >= 0)
        if used and used[-1] >= rows:
            raise ValueError(f"{name} holds {used[-1]}; expected numbers below {rows}, the rows of the pool")
        for index, following in itertools.pairwise(used):
            if index == following:
                raise ValueError(f"{name} holds {index} twice; expected a row for each sequence")


def check_bounds(cu_seqlens: Tensor | None, *, total: int | None = None, longest: int | None = None) -> None:
    if cu_seqlens is not None and may_read(cu_seqlens):
        read_lengths(cu_seqlens, total=total, longest=longest)


def unknown_size() -> int:
    """Stands for a size that depends on a tensor's contents, while `torch.compile` traces an operator."""
    return torch.library.get_ctx().new_dynamic_size()  # type: ignore[return-value]
