"""Mends two faults in the LLVM that comes with Triton, for the book's own kernels."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend

from fla_book.runtime.interpreter import LANGUAGE_LOCK

# Part of each kernel's key in Triton's cache. Change it with the mends, or old binaries would be used.
MENDS = "vector-overflow-even-sums"


def without_overflow_promises(llvm_ir: str) -> str:
    """Dropping such a promise never changes what correct code computes.

    LLVM's vectoriser can pad a pair of 32-bit shifts with a lane that nobody reads, and still mark both as free of
    overflow. The NVIDIA back end then does that lane's shift in 64 bits, so its overflow lands in the lane beside it.
    In our kernels that lane held a tile's indices, and the results were silently wrong.
    """
    return re.sub(r"= (shl|mul)(?: nuw| nsw)+ (<\d+ x i)", r"= \1 \2", llvm_ir)


def with_even_sums(ptx: str) -> str:
    """Round a thread's own float32 product before adding the one that another thread hands it.

    In `tl.sum(a * b)` threads swap products and add them, and Triton counts on all getting the same sum. LLVM fuses
    each thread's own multiplication into its addition, so the sums differ in the last bit. Threads that then store
    "the" sum to one address race.
    """
    products = set(re.findall(r"\bmul\.f32\s+(%\w+),", ptx))
    swaps = re.findall(r"shfl\.sync\.bfly\.b32\s+(%\w+), (%\w+),", ptx)
    handed = {received for received, sent in swaps if sent in products}

    def unfused(instruction: re.Match[str]) -> str:
        total, a, b, other = instruction.groups()
        if other not in handed:
            return instruction[0]
        return f"{{ .reg .f32 own; mul.rn.f32 own, {a}, {b}; add.rn.f32 {total}, own, {other}; }}"

    return re.sub(r"fma\.rn\.f32\s+(%\w+), (\S+), (\S+), (%\w+);", unfused, ptx)


@contextlib.contextmanager
def mended_compiler() -> Iterator[None]:
    """Every compilation runs inside this block, which also keeps the interpreter out."""
    with LANGUAGE_LOCK:
        stock = CUDABackend.make_ptx

        def make_ptx(backend: Any, llvm_ir: str, *rest: Any) -> Any:
            return with_even_sums(stock(backend, without_overflow_promises(llvm_ir), *rest))

        CUDABackend.make_ptx = make_ptx
        try:
            yield
        finally:
            CUDABackend.make_ptx = stock
