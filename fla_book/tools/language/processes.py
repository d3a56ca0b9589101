"""The processes of a training run: one, or the ranks that torchrun starts, and how they agree to stop."""

import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from fla_book.tools.errors import ToolError


@dataclasses.dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    def mean(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return (total / self.count).tolist()

    def any(self, is_so: bool) -> bool:
        (share,) = self.mean(is_so)
        return share > 0


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if torch.cuda.is_available():
        if index >= gpus:
            raise ToolError(f"there are more processes than the {gpus} GPUs here; lower --nproc-per-node")
        torch.cuda.set_device(index)
    device = torch.device("cuda", index) if torch.cuda.is_available() else torch.device("cpu")
    if not dist.is_torchelastic_launched():
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


STOPPING = (
    b"\nStopping after this step, to save the run. Another Ctrl-C ends it at once, and loses the unsaved steps.\n"
)
DOUBLE_PRESS_SECONDS = 1.0


@contextlib.contextmanager
def noted_signals(*, shown: bool) -> Iterator[list[int]]:
    """Ctrl-C, SIGTERM and a hang-up are only noted, so that no step is left half done. A later one acts at once."""
    noted: list[int] = []
    requests = signal.SIGINT, signal.SIGTERM
    first_times: dict[int, float] = {}

    def note(number: int, frame: Any) -> None:
        if shown and not noted:
            with contextlib.suppress(OSError):
                os.write(2, STOPPING)  # not through a stream, which the signal may have interrupted
        noted.append(number)
        waited = time.monotonic() - first_times.setdefault(number, time.monotonic())
        if number in requests and waited > DOUBLE_PRESS_SECONDS:  # whereas a closing terminal can send several hang-ups
            signal.signal(number, before[number])
            signal.raise_signal(number)

    numbers: list[int] = list(requests)
    # Windows has no hang-up, and nohup ignores it.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
