"""How a chapter describes a benchmark: the work, who competes, and the speed to reach."""

import dataclasses
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence

import torch

from fla_book.lab.gradients import Arguments, Function

PEER_LABELS = {"liger_kernel": "Liger"}


@dataclasses.dataclass(frozen=True)
class Workload:
    """One size of a benchmark. Every contender is called with the same keyword `arguments`."""

    operator: Function
    reference: Function
    arguments: Arguments
    least_bytes: int
    matrix_flops: int = 0
    backward: bool = False
    peers: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # The chapter's other versions of the operator, timed to show what each trick buys.
    alternatives: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    # Replace some arguments while errors are measured: no two libraries drop the same elements, for example.
    when_compared: Arguments = dataclasses.field(default_factory=dict)
    # The peers that compute something else, and are timed only as a yardstick. They get no error.
    yardsticks: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class NearFloor:
    ratio: float


@dataclasses.dataclass(frozen=True)
class FasterThan:
    ratio: float
    peer: str | None = None  # None is whichever peer is fastest
    memory_ratio: float | None = None  # the most, as a share of that peer's


@dataclasses.dataclass(frozen=True)
class NearPeer:
    ratio: float
    peer: str
    memory_ratio: float | None = None


Target = NearFloor | FasterThan | NearPeer


@dataclasses.dataclass(frozen=True)
class Benchmark:
    workload: Callable[..., Workload]
    title: str
    sizes: Sequence[int]
    target: Target | None
    variants: Mapping[str, Arguments]
    decodes: bool = False

    @property
    def name(self) -> str:
        return self.workload.__name__

    @property
    def axis(self) -> inspect.Parameter:
        """The workload's first parameter, which is swept. Its default is the headline size."""
        return next(iter(inspect.signature(self.workload).parameters.values()))

    @property
    def sweep(self) -> list[int]:
        return sorted({*self.sizes, self.axis.default})


def benchmark(
    title: str,
    *,
    sizes: Sequence[int],
    target: Target | None = None,
    variants: Mapping[str, Arguments] | None = None,
    decodes: bool = False,
) -> Callable[[Callable[..., Workload]], Benchmark]:
    """Decorates a function that builds a `Workload`. `variants` are other arguments for it, such as packing.

    `decodes` says that a size of 1 is a step of decoding, for which the host's time is measured too.
    """
    return lambda workload: Benchmark(workload, title, sizes, target, variants or {}, decodes)


def installed_peer(
    module: str, name: str, call: Function = lambda function, **arguments: function(**arguments)
) -> dict[str, Function]:
    """`{library: function}` if that library is installed, and otherwise nothing. `call` can adapt the arguments."""
    library = module.partition(".")[0]
    if importlib.util.find_spec(library) is None:
        return {}
    label = PEER_LABELS.get(library, library)
    return {label: lambda **arguments: call(getattr(importlib.import_module(module), name), **arguments)}


def torch_peers(function: Function) -> dict[str, Function]:
    """Plain PyTorch as it is, and compiled for this one shape."""
    return {"eager": function, "torch.compile": torch.compile(function, dynamic=False)}
