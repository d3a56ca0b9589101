"""Times a benchmark's contenders and the GPU's own limits, all in one run."""

import copy
import dataclasses
import datetime
import functools
import importlib.metadata
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fla_book.lab.benchmarks import Benchmark, Workload
from fla_book.lab.checks import GPU_OBSTACLE
from fla_book.lab.compare import relative_errors
from fla_book.lab.fingerprint import fingerprint
from fla_book.lab.gradients import (
    Function,
    as_leaves,
    evaluate,
    evaluate_exactly,
    is_floating,
    outputs_of,
    random_upstream,
)
from fla_book.lab.measurements import OURS, Measurement, Point
from fla_book.lab.records import Machine, MeasurementError
from fla_book.runtime.kernel import CAN_COMPILE
from fla_book.runtime.stand_ins import triton

ROUNDS = 5
SLOW_MS, SLOW_ROUNDS = 20, 3  # a longer call gets fewer rounds, to bound the time that a benchmark takes
HOST_CALLS = 100
METHOD = (
    f"The contenders take turns for {ROUNDS} rounds of triton.testing.do_bench, which clears the L2 cache before "
    "every call. Each time is the lowest of the rounds' medians, since a busy host only ever adds time; "
    f"a call of over {SLOW_MS} ms gets {SLOW_ROUNDS} rounds. "
    "Every contender's backward pass runs on the calling thread, since autograd's hand-over to its own thread "
    "can outlast these kernels. The floor is the least bytes over the rate of a 2 GiB copy, or the matrix flops "
    "over the rate of an 8192³ bfloat16 matmul, whichever is larger. The error is the largest relative error of "
    "any output or gradient against the float64 reference. Memory is the peak above the inputs. "
    f"The host's time is the mean of {HOST_CALLS} forward calls that nothing waits for, in the best of {ROUNDS} rounds."
)
LIBRARIES = ("torch", "triton", "fla-core", "liger-kernel", "mamba-ssm")


def obstacle() -> str | None:
    """Why nothing can be timed here, if so."""
    if not torch.cuda.is_available():
        return "there is no GPU here"
    return GPU_OBSTACLE or (None if CAN_COMPILE else "TRITON_INTERPRET is set")


def _milliseconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    best = dict.fromkeys(calls, math.inf)
    with torch.autograd.set_multithreading_enabled(False):
        for turn, name in itertools.product(range(ROUNDS), calls):
            if turn < SLOW_ROUNDS or best[name] <= SLOW_MS:
                median = triton.testing.do_bench(calls[name], warmup=5, rep=30, return_mode="median")
                best[name] = min(best[name], round(median, 5))
    return best


def host_microseconds(workload: Workload) -> dict[str, float]:
    """How long a forward call keeps the host, for our operator and each peer."""
    # torch.compile is left out: it would be given a whole model, and not one operator at a time.
    contenders = {OURS: workload.operator, **{name: f for name, f in workload.peers.items() if name != "torch.compile"}}
    best = dict.fromkeys(contenders, math.inf)
    with torch.no_grad():
        for _, name in itertools.product(range(ROUNDS), contenders):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(HOST_CALLS):
                contenders[name](**workload.arguments)
            best[name] = min(best[name], round((time.perf_counter() - began) / HOST_CALLS * 1e6, 1))
    return best


@functools.cache
def this_machine() -> Machine:
    if reason := obstacle():
        raise MeasurementError(f"cannot measure: {reason}")
    source = torch.randn(2**29, device="cuda")
    target, matrix = torch.empty_like(source), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    ms = _milliseconds({"copy": lambda: target.copy_(source), "matmul": lambda: matrix @ matrix})
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in LIBRARIES}
    return Machine(
        card=torch.cuda.get_device_name(),
        bytes_per_second=round(2 * source.nbytes / ms["copy"] * 1e3),
        flops_per_second=round(2 * 8192**3 / ms["matmul"] * 1e3),
        versions={name: found.version for name, found in installed.items() if found},
    )


def _floor_ms(workload: Workload, machine: Machine) -> float:
    seconds = max(workload.least_bytes / machine.bytes_per_second, workload.matrix_flops / machine.flops_per_second)
    return round(seconds * 1e3, 5)


def _upstream(workload: Workload) -> list[Tensor] | None:
    return random_upstream(outputs_of(workload.operator(**workload.arguments))) if workload.backward else None


def _one_step(contender: Function, workload: Workload, upstream: Sequence[Tensor] | None) -> Callable[[], Any]:
    if upstream is None:
        return lambda: contender(**workload.arguments)
    leaves = as_leaves(workload.arguments)
    inputs = list(filter(is_floating, leaves.values()))
    return lambda: torch.autograd.grad(list(filter(is_floating, outputs_of(contender(**leaves)))), inputs, upstream)


def _peak_bytes(step: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def build(benchmark: Benchmark, **arguments: Any) -> Workload:
    torch.compiler.reset()  # or a long sweep would reach the limit on recompiling, and time eager code
    torch.manual_seed(0)
    return benchmark.workload(**arguments)


def _contenders(workload: Workload) -> dict[str, Function]:
    return {OURS: workload.operator, **workload.alternatives, **workload.peers}


def _own_copy(workload: Workload) -> Workload:
    """Some peers overwrite their inputs, which must not change what the next contender is given."""
    return dataclasses.replace(workload, arguments=copy.deepcopy(workload.arguments))


def _time_all(workload: Workload, machine: Machine, size: str, failures: list[str]) -> Point:
    calls, upstream = {}, _upstream(workload)
    for name, contender in _contenders(workload).items():
        call = _one_step(contender, _own_copy(workload), upstream)
        try:
            call()
            calls[name] = call
        except Exception as error:
            if name == OURS:
                raise
            reason = str(error).partition("\n")[0][:100]
            failures.append(f"{name} failed at {size} ({type(error).__name__}: {reason})")
    return Point(_floor_ms(workload, machine), _milliseconds(calls), _peak_bytes(calls[OURS]))


def _errors_and_memory(workload: Workload, names: Sequence[str]) -> tuple[dict[str, float | None], dict[str, int]]:
    errors: dict[str, float | None] = dict.fromkeys(names)
    peaks, upstream = {}, _upstream(workload)
    arguments = {**workload.arguments, **workload.when_compared}
    exact = evaluate_exactly(workload.reference, arguments, upstream)
    for name in names:
        contender = _contenders(workload)[name]
        if name not in workload.yardsticks:
            results = evaluate(contender, *copy.deepcopy((arguments, upstream)))
            each_error = torch.tensor([relative_errors(results[key], exact[key])[0] for key in exact])
            errors[name] = float(f"{each_error.max():.3g}")
        peaks[name] = _peak_bytes(_one_step(contender, _own_copy(workload), upstream))
    return errors, peaks


def contest(workload: Workload) -> dict[str, Any]:
    """For an experiment: the floor, and each contender's time and peak memory, by the method of a benchmark."""
    failures: list[str] = []
    point, upstream = _time_all(workload, this_machine(), "this size", failures), _upstream(workload)
    if failures:
        raise MeasurementError("; ".join(failures))
    peaks = {name: _peak_bytes(_one_step(each, workload, upstream)) for name, each in _contenders(workload).items()}
    return {"floor ms": point.floor_ms, "ms": point.ms, "peak bytes": peaks}


def with_host_ahead(workload: Workload) -> dict[str, float]:
    """Each contender's median time in ms, if the GPU has other work to finish while the host launches it."""
    other_work, upstream = torch.empty(2**29, device="cuda"), _upstream(workload)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once(step: Callable[[], Any]) -> float:
        for _ in range(12):  # about 8 ms
            other_work.zero_()
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    steps = {name: _one_step(each, workload, upstream) for name, each in _contenders(workload).items()}
    with torch.autograd.set_multithreading_enabled(False):
        return {name: round(statistics.median(once(step) for _ in range(9)), 5) for name, step in steps.items()}


def time_variant(benchmark: Benchmark, name: str) -> Point:
    workload = build(benchmark, **benchmark.variants[name])
    step = _one_step(workload.operator, workload, _upstream(workload))
    return Point(_floor_ms(workload, this_machine()), _milliseconds({OURS: step}), _peak_bytes(step))


def measure(benchmark: Benchmark, on_point: Callable[[], None] = lambda: None) -> Measurement:
    """Time everyone at each size of the sweep, and our operator on each variant. `on_point` follows each."""
    machine, axis = this_machine(), benchmark.axis
    failures: list[str] = []
    sweep, variants = {}, {}
    # Some peers tune themselves once, at the first size that they meet, so that must be the headline.
    for size in sorted(benchmark.sweep, key=lambda size: size != axis.default):
        try:
            workload = build(benchmark, **{axis.name: size})
            sweep[size] = _time_all(workload, machine, f"{axis.name} = {size}", failures)
            if size == axis.default:
                peers = [name for name in workload.peers if name in sweep[size].ms]
                errors, peaks = _errors_and_memory(workload, list(sweep[size].ms))
            del workload
        except torch.OutOfMemoryError as error:
            if size <= axis.default:
                raise MeasurementError(f"{benchmark.name} does not fit in this GPU's memory") from error
            failures.append(f"{axis.name} = {size} does not fit in this GPU's memory")
        on_point()
    for name in benchmark.variants:
        variants[name] = time_variant(benchmark, name)
        on_point()
    return Measurement(
        name=benchmark.name,
        date=datetime.date.today().isoformat(),
        method=METHOD,
        code_hash=fingerprint(benchmark.workload),
        machine=machine,
        axis=axis.name,
        headline_size=axis.default,
        peers=peers,
        sweep=dict(sorted(sweep.items())),
        variants=variants,
        errors=errors,
        peak_bytes=peaks,
        failures=failures,
        host_microseconds=host_microseconds(build(benchmark, **{axis.name: 1})) if benchmark.decodes else {},
    )
