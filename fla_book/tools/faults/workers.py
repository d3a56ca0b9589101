"""Tries the book's functions, in this process or in several."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

from fla_book.lab.catalogue import catalogue
from fla_book.lab.checks import DEVICE, Check
from fla_book.tools.faults.functions import Function, book_functions
from fla_book.tools.faults.harmless import Harmless
from fla_book.tools.faults.running import Runner
from fla_book.tools.faults.trial import Outcome, Plan, try_function

# The checks use a GPU if they see one, and a fault is planted only in what the interpreter runs.
WORKER_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


@functools.cache
def _workers_runner() -> Runner:
    return Runner(book_functions(), catalogue(Check))


def _try_in_worker(plan: Plan, harmless: Harmless, name: str) -> list[Outcome]:
    runner = _workers_runner()
    function = next(each for each in runner.functions if each.name == name)
    with runner.watching():
        return try_function(runner, function, plan, harmless.get(name, {}))


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The tensors are small, and on a busy machine more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def try_functions(
    functions: Sequence[Function], chosen: Sequence[Function], plan: Plan, harmless: Harmless, workers: int
) -> Iterator[list[Outcome]]:
    """The outcomes of each `chosen` function, in order."""
    if workers == 1 and DEVICE.type == "cpu":
        runner = Runner(functions, catalogue(Check))
        with _one_thread(), runner.watching():
            yield from (try_function(runner, each, plan, harmless.get(each.name, {})) for each in chosen)
        return
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, WORKER_ENVIRONMENT),
        concurrent.futures.ProcessPoolExecutor(workers, context) as pool,
    ):
        yield from pool.map(functools.partial(_try_in_worker, plan, harmless), [each.name for each in chosen])
