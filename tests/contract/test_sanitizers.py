"""NVIDIA's compute-sanitizer finds no stray access and no race in shared memory, in any kernel.

Run as a program, this file makes the calls that the sanitizer watches.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import triton.language as tl
from sampling import every_kernel, launches_of, launches_of_decoding, step_of_decoding, upstream_for

from fla_book.checks.scaling.serving import POOLED
from fla_book.lab.catalogue import everything
from fla_book.lab.examples import Example, Sample
from fla_book.lab.gradients import evaluate
from fla_book.runtime import jit

SANITIZER = shutil.which("compute-sanitizer")
SHARES = 4
# Ragged tiles; then the tuned tiles, with an empty sequence.
SMALL = [
    {"lengths": [37, 37], "packed": False, "H": 3, "D": 21, "dtype": torch.float32, "seed": 1},
    {"lengths": [70, 0, 133], "H": 2, "D": 64, "dtype": torch.bfloat16, "seed": 0},
    {"lengths": [70, 0, 133], "H": 2, "D": 128, "dtype": torch.bfloat16, "seed": 2},
]
# Sequences that are cut into segments. Narrow and wide keys are joined by different kernels.
LONG = [
    {"lengths": [4200], "H": 1, "D": 64, "dtype": torch.bfloat16, "seed": 3},
    {"lengths": [8300], "H": 1, "D": 128, "dtype": torch.bfloat16, "seed": 3},
]

needs_sanitizer = pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer")


def sizes_for(example):
    return SMALL if example.stepwise else SMALL + LONG


def sanitized(tool, calls):
    # With PyTorch's cache of memory, an access just past a tensor would land in the same allocation.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "regex=^[a-z0-9_]+_kernel$"]
    options += ["--report-api-errors", "no"]  # Triton 3.9 tries a call that older drivers refuse, and then does without
    command = [SANITIZER, *options, sys.executable, __file__, calls]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.gpu
@needs_sanitizer
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, share):
    result = sanitized(tool, str(share))
    assert result.returncode == 0, result.stdout[:6000] + result.stdout[-1500:] + result.stderr[-1500:]
    assert "SUMMARY: 0 " in result.stdout


@pytest.mark.gpu
@needs_sanitizer
def test_the_sanitizer_finds_a_planted_access():
    result = sanitized("memcheck", "planted")
    assert result.returncode != 0
    assert "Invalid __global__ write" in result.stdout


def test_these_sizes_reach_every_kernel():
    calls = [(example, sizes) for example in everything(Example) for sizes in sizes_for(example)]
    launches = [each for example, sizes in calls for each in launches_of(example, **sizes)]
    launches += launches_of_decoding(**SMALL[0])
    assert {each.kernel.__name__ for each in launches} == every_kernel()


@jit
def one_too_far_kernel(ptr):
    tl.store(ptr + 5, 0.0)


def on_the_host(matmul):
    return lambda *factors, out, out_dtype=None: out.copy_(matmul(*(each.to("cpu", out.dtype) for each in factors)))


def step_in_a_pool(name):
    """With the pool's last row, padding, and an index just beyond the pool."""
    function, _, make = POOLED[name]
    inputs = make(shape=(3, 1, 21) if name == "convolution" else (3, 1, 3, 21, 21))
    pool = inputs.pop("initial_state")
    function(**inputs, state_pool=pool, state_indices=torch.tensor([2, -1, 3], device=pool.device))


if __name__ == "__main__":
    if sys.argv[1] == "planted":
        one_too_far_kernel[(1,)](torch.empty(5, device="cuda"))
    else:
        torch.mm, torch.addmm = on_the_host(torch.mm), on_the_host(torch.addmm)  # racecheck crashes in cuBLAS
        torch.nn.Linear.forward = lambda head, x: x
        for example in everything(Example)[int(sys.argv[1]) :: SHARES]:
            for sizes in sizes_for(example):
                # The upstream gradients must be random: racecheck passes two writes of the same value.
                arguments = example.arguments(Sample(**sizes))
                evaluate(example.operator, arguments, upstream_for(example, arguments))
        for sizes in SMALL[int(sys.argv[1]) :: SHARES]:
            step_of_decoding(**sizes)
        for name in list(POOLED)[int(sys.argv[1]) :: SHARES]:
            step_in_a_pool(name)
    torch.cuda.synchronize()
