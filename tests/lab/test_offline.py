"""The offline compilation notices a kernel that its GPU would refuse to launch."""

import pytest
import torch
import triton.language as tl

from fla_book.lab.offline import ARCHITECTURES, compile_for, exceeded_limits
from fla_book.runtime import jit, recorded_launches


@jit
def matmuls_kernel(a, b, out, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """Three sums of matmuls, all alive at once."""
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    first, second, third = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    for step in range(steps):
        left = tl.load(a + step * M * K + rows * K + inner[None, :])
        right = b + inner[:, None] * N + columns
        first = tl.dot(left, tl.load(right), first)
        second = tl.dot(left, tl.load(right + K * N), second)
        third = tl.dot(left, tl.load(right + 2 * K * N), third)
    tl.store(out + rows * N + columns, first * second + third)


def exceeded(architecture, **tile):
    operand = torch.empty(1, dtype=torch.bfloat16, device="meta")
    with recorded_launches() as launches:
        matmuls_kernel[(1,)](operand, operand, operand, 3, **tile, num_warps=8, num_stages=1)
    return exceeded_limits(compile_for(launches[0], architecture), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_small_tiles_fit(architecture):
    assert exceeded(architecture, M=16, N=16, K=16) == []


def test_too_much_tensor_memory_is_noticed():
    assert exceeded("sm100", M=128, N=256, K=16) == ["768 columns of tensor memory, of 512"]
