"""Large matmuls, which go to cuBLAS through PyTorch."""

import functools

import torch
from torch import Tensor

from fla_book.runtime.kernel import has_data
from fla_book.runtime.support import is_old_gpu


@functools.cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Only cuBLAS has matmuls that widen, and torch refuses those of bfloat16 on a GPU before sm80."""
    return device.type == "cuda" and not (dtype == torch.bfloat16 and is_old_gpu(device))


def multiply(a: Tensor, b: Tensor, *, out: Tensor, plus: Tensor | None = None) -> None:
    """`out = a @ b + plus`, rounded once. `out` may be float32 when `a` and `b` have 16 bits, and may be `plus`."""
    if not has_data(out):
        return
    if not _can_widen(out.device, a.dtype) or 0 in (*a.shape, *b.shape):
        a, b = a.to(out.dtype), b.to(out.dtype)
    widening: dict = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if plus is None:
        torch.mm(a, b, out=out, **widening)
    else:
        torch.addmm(plus, a, b, out=out, **widening)
