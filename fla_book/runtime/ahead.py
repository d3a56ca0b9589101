"""Compiles kernels before they are launched, so that a step with dozens of them can use every core."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fla_book.runtime.kernel import CAN_COMPILE, Launch, Rehearsal, recorded_launches
from fla_book.runtime.modes import hides_overwriting, is_eager
from fla_book.runtime.support import TRITON_OBSTACLE
from fla_book.runtime.tuples import map_fields

if TRITON_OBSTACLE is None:  # otherwise `compile_ahead` does nothing
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from fla_book.runtime.compiler import compiler_workarounds

Step = Callable[..., None]

_compiled_steps: set[Hashable] = set()


def specialise(launch: Launch, target: "GPUTarget") -> tuple["ASTSource", Any]:
    """The source and the options that Triton would compile for this launch."""
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialisation = kernel._pack_args(backend, launch.kwargs, *bind(*launch.args, **launch.kwargs))
    return ASTSource(kernel, *specialisation), options


def _emptied(value: Any, device: torch.device | str) -> Any:
    """The value with a new, empty tensor in place of each one that it holds."""
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device=device)
    if isinstance(value, tuple):
        return map_fields(lambda each: _emptied(each, device), value)
    if isinstance(value, dict):
        return {name: _emptied(each, device) for name, each in value.items()}
    return value


def rehearse(step: Step, sizes: Hashable, *tensors: Any) -> list[Launch]:
    """The launches of `step(sizes, *tensors)`, with meta tensors. Nothing is allocated or run."""
    # The caller's hooks must not see these tensors: checkpointing's would count them.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach(), lambda each: each)
    with (
        own_hooks if hides_overwriting() else contextlib.nullcontext(),
        torch.autograd.set_multithreading_enabled(False),
        Rehearsal(),
        recorded_launches() as launches,
    ):
        step(sizes, *_emptied(tensors, tensors[0].device))
    return [Launch(each.kernel, each.grid, *_emptied((each.args, each.kwargs), "meta")) for each in launches]


def compile_together(launches: Sequence[Launch]) -> None:
    """Fill Triton's cache on disk, for the current GPU."""
    driver = triton.runtime.driver.active
    target = driver.get_current_target()

    def compile_one(source: ASTSource, options: Any) -> None:
        compiled = triton.compile(source, target=target, options=vars(options))
        driver.launcher_cls(source, compiled.metadata)  # Triton 3.6 runs a C compiler for each, which takes as long

    with compiler_workarounds(), ThreadPoolExecutor() as threads:
        needed = (specialise(each, target) for each in launches if 0 not in each.grid)
        distinct = {(source.hash(), options.hash()): (source, options) for source, options in needed}
        for job in [threads.submit(compile_one, *each) for each in distinct.values()]:
            job.result()


def _can_compile_ahead(tensors: Sequence[Tensor]) -> bool:
    if not (CAN_COMPILE and is_eager(*tensors)):
        return False
    if torch.is_anomaly_enabled():  # it reads every gradient, and a rehearsal's hold no values
        return False
    return all(each.is_cuda and not each.is_nested for each in tensors)  # a nested tensor has no shape to copy


def compile_ahead(step: Step, sizes: Hashable, *tensors: Tensor | None) -> None:
    """Compile what `step(sizes, *tensors)` would launch, if all the tensors are on a GPU.

    This is done once for each `sizes` and choice of dtypes. A kernel that it misses is compiled at its launch.
    Whatever the step or the compiler raises reaches the caller, and the next call tries again. So the step should
    check its arguments as the real one does, and accept all that the real one accepts.
    """
    given = [each for each in tensors if each is not None]
    if not _can_compile_ahead(given):
        return
    device, autocast = given[0].device, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    key = step, sizes, device, autocast, *(None if each is None else each.dtype for each in tensors)
    if key not in _compiled_steps:
        with torch.cuda.device(device):
            compile_together(rehearse(step, sizes, *tensors))
        _compiled_steps.add(key)
