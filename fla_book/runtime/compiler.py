"""Workarounds for two faults in the LLVM that comes with Triton. They apply only to the book's own kernels.

`tests/runtime/test_compiler.py` reproduces each fault, and fails if one comes or goes with a version of Triton.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDABackend

from fla_book.runtime.interpreter import LANGUAGE_LOCK
from fla_book.runtime.support import major_and_minor

LANES_CAN_OVERFLOW = major_and_minor(triton.__version__) < (3, 7)

# Part of each kernel's key in Triton's cache. Raise it when a workaround changes, or old binaries would be used.
WORKAROUNDS_REVISION = 3


def without_overflow_flags(llvm_ir: str) -> str:
    """Drop `nuw` and `nsw` from vector shifts and products, which never changes what correct code computes.

    LLVM's vectoriser can pad a pair of 32-bit shifts with a lane that nobody reads, and still mark both as free of
    overflow. Triton 3.6's NVIDIA back end packs such a pair with 64-bit arithmetic, and trusts the flags to do the
    shift in 64 bits too. So the padding's overflow lands in the lane beside it, which may hold a tile's indices.
    Later back ends compute each lane in a 32-bit register of its own.
    """
    return re.sub(r"= (shl|mul)(?: nuw| nsw)+ (<\d+ x i)", r"= \1 \2", llvm_ir)


def _made_from(registers: set[str], instruction: str, ptx: str) -> set[str]:
    """The registers that this instruction fills from any of those."""
    made = set()
    for results, operands in re.findall(rf"\b(?:{instruction})\s+(\{{.*?\}}|%\w+), (.*?);", ptx):
        if registers.intersection(re.findall(r"%\w+", operands)):
            made.update(re.findall(r"%\w+", results))
    return made


def _handed_products(ptx: str) -> set[str]:
    """The registers in which a thread receives another's product. A float64 travels as two halves."""
    swap = r"shfl\.sync\.bfly\.b32"
    singles, doubles = (set(re.findall(rf"\bmul\.{kind}\s+(%\w+),", ptx)) for kind in ("f32", "f64"))
    halves = _made_from(doubles, r"cvt\.u32\.u64|mov\.b64", ptx)
    received = _made_from(halves, swap, ptx)
    widened = _made_from(received, r"cvt\.u64\.u32", ptx)
    return _made_from(singles, swap, ptx) | _made_from(received | widened, r"or\.b64|mov\.b64", ptx)


def with_even_sums(ptx: str) -> str:
    """Round a thread's own product before adding the one that another thread hands it.

    In `tl.sum(a * b)` threads swap products and add them, and Triton counts on all getting the same sum. LLVM fuses
    each thread's own multiplication into its addition, so the sums differ in the last bit. Threads that then store
    "the" sum to one address race.

    Triton's public controls are too coarse. `enable_fp_fusion=False` splits every multiply-add of a kernel.
    `libdevice.mul_rn` also splits those that add up a thread's own products, and flushes subnormal numbers to zero.
    """
    handed = _handed_products(ptx)

    def unfused(instruction: re.Match[str]) -> str:
        kind, total, a, b, other = instruction.groups()
        if other not in handed:
            return instruction[0]
        return f"{{ .reg .{kind} own; mul.rn.{kind} own, {a}, {b}; add.rn.{kind} {total}, own, {other}; }}"

    return re.sub(r"fma\.rn\.(f32|f64)\s+(%\w+), (\S+), (\S+), (%\w+);", unfused, ptx)


@contextlib.contextmanager
def compiler_workarounds() -> Iterator[None]:
    """Every compilation runs inside this block, which also keeps the interpreter out.

    Triton's `add_stages_inspection_hook` would not serve: from 3.7 on, while it is set, every launch on every thread
    has another cache key, and so compiles again.
    """
    with LANGUAGE_LOCK:
        stock = CUDABackend.make_ptx

        def make_ptx(backend: Any, llvm_ir: str, *rest: Any) -> Any:
            if LANES_CAN_OVERFLOW:
                llvm_ir = without_overflow_flags(llvm_ir)
            return with_even_sums(stock(backend, llvm_ir, *rest))

        CUDABackend.make_ptx = make_ptx
        try:
            yield
        finally:
            CUDABackend.make_ptx = stock
