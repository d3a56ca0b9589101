"""Times an operator's first call, in a process of its own that starts with nothing in Triton's cache."""

import importlib
import os
import subprocess
import sys
import tempfile
import time

import torch

from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.gradients import as_leaves, is_floating, outputs_of
from fla_book.lab.records import MeasurementError

METHOD = (
    "A first call is timed in a new process with an empty Triton cache, from the call until the GPU has finished, "
    "with the backward pass if the workload has one."
)


def first_call_seconds(benchmark: Benchmark) -> float:
    """For a benchmark of the package, at its headline size."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __name__, benchmark.workload.__module__, benchmark.name]
        child = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, capture_output=True, text=True)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2]
        raise MeasurementError(f"the first call of {benchmark.name} failed: {reason}")
    return round(float(child.stdout.split()[-1]), 1)


def _time_here(benchmark: Benchmark) -> float:
    workload = benchmark.workload()
    arguments = as_leaves(workload.arguments) if workload.backward else workload.arguments
    torch.cuda.synchronize()
    began = time.perf_counter()
    outputs = list(filter(is_floating, outputs_of(workload.operator(**arguments))))
    if workload.backward:
        torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])
    torch.cuda.synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_time_here(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])))
