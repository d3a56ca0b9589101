"""Stand-ins for a group of processes, so that one process can check or time what needs several."""

import concurrent.futures
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fla_book.runtime.torch_private import register_process_group, unregister_process_group

Result = TypeVar("Result")
Swap = Callable[[int, Tensor], Tensor]  # from a rank and its tensor to a stack of every rank's

_serial_numbers = itertools.count()


class StandIn(dist.ProcessGroup):
    """It has the two collectives that the operators use. `sent` lists how many bytes this rank brought to each."""

    def __init__(self, rank: int, count: int, swap: Swap) -> None:
        super().__init__(rank, count)
        self.label, self.swap, self.sent = f"fla_book stand-in {next(_serial_numbers)}", swap, list[int]()

    @property
    def group_name(self) -> Any:
        return self.label

    def _everyones(self, tensor: Tensor) -> Tensor:
        self.sent.append(tensor.nbytes)
        return self.swap(self.rank(), tensor)

    def all_gather_single(self, output: Tensor, own: Tensor, *options: Any) -> Any:
        output.view(self.size(), *own.shape).copy_(self._everyones(own))

    # Its name in torch 2.11.
    _allgather_base = all_gather_single  # type: ignore[assignment]

    def allreduce(self, tensors: Any, *options: Any) -> Any:
        tensors[0].copy_(self._everyones(tensors[0]).sum(0))


@contextlib.contextmanager
def _registered(group: StandIn) -> Iterator[StandIn]:
    register_process_group(group.label, group)
    try:
        yield group
    finally:
        unregister_process_group(group.label)


def lone_rank(rank: int, count: int) -> contextlib.AbstractContextManager[StandIn]:
    """One rank of `count`, for timing its own work. It hears its own messages from all the others, by a local copy."""
    return _registered(StandIn(rank, count, lambda _, tensor: tensor.expand(count, *tensor.shape)))


def on_ranks(count: int, function: Callable[[Any], Result]) -> list[Result]:
    """`function(process_group)` on each of `count` threads, which play the ranks. A rank's error stops them all."""
    barrier, posted = threading.Barrier(count), dict[int, Tensor]()

    def swap(rank: int, tensor: Tensor) -> Tensor:
        posted[rank] = tensor.to("cpu", copy=True)  # the ranks may be in different streams
        barrier.wait()
        stack = torch.stack([posted[each] for each in range(count)])
        barrier.wait()
        return stack.to(tensor.device)

    def play(rank: int) -> Result:
        # Autograd has one thread for each GPU, on which one rank's backward would wait for ever for another's.
        with _registered(StandIn(rank, count, swap)) as group, torch.autograd.set_multithreading_enabled(False):
            try:
                return function(group)
            except BaseException:
                barrier.abort()
                raise

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        plays = [threads.submit(play, rank) for rank in range(count)]
    for each in plays:
        if not isinstance(each.exception(), threading.BrokenBarrierError | None):
            each.result()
    return [each.result() for each in plays]
