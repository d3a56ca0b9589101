"""Work that overlaps: two launches on the GPU at once, or a copy to the host beside a launch."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fla_book.runtime.kernel import has_data


@functools.cache
def _partner(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Always the same one, because each stream that allocates has to reserve memory of its own."""
    return torch.cuda.Stream(stream.device)


def side_by_side(like: Tensor, first: Callable[[], object], second: Callable[[], object]) -> None:
    """Run two independent steps on the GPU of `like`, in two streams. Whatever is launched later waits for both."""
    if not (like.is_cuda and has_data(like)):
        first()
        second()
        return
    current = torch.cuda.current_stream(like.device)
    other = _partner(current)
    other.wait_stream(current)
    try:
        with torch.cuda.stream(other):
            first()
        second()
    finally:
        current.wait_stream(other)


def without_waiting(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For steps that need none of the GPU's earlier results. Reading theirs then does not wait for that work."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(_partner(torch.cuda.current_stream(device)))


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function that is returned waits for that copy, but not for later launches."""
    if not (tensor.is_cuda and has_data(tensor)):
        return lambda: tensor
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait
