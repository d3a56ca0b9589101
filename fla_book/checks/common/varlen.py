# Extracted from chapters/1_triton/03_finding_chunks.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Variable-length sequences: their bounds, their chunks and the tail."""

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.common.varlen import count_sequences, count_slots, find_chunk
from fla_book.runtime import cdiv, jit
from fla_book.runtime.stand_ins import tl


@jit
def report_kernel(found_ptr: tl.tensor, cu_seqlens: tl.tensor, N: tl.int64, T: tl.int64, C: tl.int64) -> None:
    slot = tl.program_id(0).to(tl.int64)
    found = find_chunk(slot, cu_seqlens, N, T, C)
    for column in tl.static_range(4):
        tl.store(found_ptr + 4 * slot + column, found[column])


def report_chunks(x: Tensor, cu_seqlens: Tensor | None, C: int) -> list[list[int]]:
    """`[n, c, start, end]` for each slot."""
    found = torch.empty(count_slots(x, cu_seqlens, C), 4, dtype=torch.int64, device=x.device)
    report_kernel[(len(found),)](found, cu_seqlens, count_sequences(x, cu_seqlens), x.shape[1], C)
    return found.tolist()


@lab.check(
    lab.case(lengths=[6, 1, 6], C=4, packed=True),
    lab.case(lengths=[128, 0, 128], C=64, packed=True),
    lab.case(lengths=[0, 0, 16, 24, 0, 0], C=16, packed=True),
    lab.case(lengths=[63, 64, 65, 1, 127], C=64, packed=True),
    lab.case(lengths=[3, 0, 2], C=1, packed=True),
    lab.case(lengths=[10, 10, 10], C=3, packed=False),
    lab.full_size(lengths=range(2050), C=24, packed=True),
)
def every_chunk_is_found_once(lengths: list[int], C: int, packed: bool) -> None:
    expected, first = [], 0
    for n, L in enumerate(lengths):
        expected += [[n, c, first + c * C, first + min(c * C + C, L)] for c in range(cdiv(L, C))]
        first += L
    x = lab.randn(1, sum(lengths)) if packed else lab.randn(len(lengths), lengths[0])
    found = report_chunks(x, lab.bounds_of(lengths) if packed else None, C)
    assert [[n, c, start, end] for n, c, start, end in found if start < end] == expected


@lab.check(
    lab.case(bounds=[0, 50, 20, 64]),
    lab.case(bounds=[40, 50, 64]),
    lab.case(bounds=[-9, 30, 900]),
    lab.case(bounds=[2**63 - 1, -(2**63), 2**63 - 1, 0]),
)
def bad_bounds_stay_inside(bounds: list[int]) -> None:
    for n, _, start, end in report_chunks(lab.randn(1, 64), torch.tensor(bounds, device=lab.DEVICE), 16):
        assert 0 <= n < len(bounds) - 1
        assert 0 <= start <= end <= 64


@lab.check()
def refilled_bounds_are_followed() -> None:
    x, cu_seqlens = lab.randn(1, 64), lab.bounds_of([16, 48])
    assert report_chunks(x, cu_seqlens, 32)[0] == [0, 0, 0, 16]
    cu_seqlens.copy_(lab.bounds_of([48, 16]))
    assert report_chunks(x, cu_seqlens, 32) == report_chunks(x, lab.bounds_of([48, 16]), 32)
