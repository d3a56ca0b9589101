"""Context parallelism as a caller meets it: from a call that describes the whole, to one on a rank's own sequences.

A rank's own sequences are a run of the whole's. The first is always the last of the rank before, even if it has no
token here. So exactly one sequence of each row crosses from a rank to the next, and an operator need not ask which.
"""

import bisect
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from fla_book.runtime.agreement import require_same_call, tell_other_ranks
from fla_book.runtime.arguments import require_cu_seqlens, require_tensor
from fla_book.runtime.contents import read_lengths, unknown_size
from fla_book.runtime.kernel import is_traced
from fla_book.runtime.modes import wants_gradient
from fla_book.runtime.ranks import group_name, rank_and_count, sum_over_ranks
from fla_book.runtime.registration import Call, operator

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Slicing(NamedTuple):
    """What a `sliced` function finds in its `process_group`, unless that is None."""

    group: str
    whole: Tensor | None  # the caller's `cu_seqlens`, on the host


class Roles(NamedTuple):
    """The names of a function's parameters."""

    tokens: str
    initial: str
    keep_final: str


def group_of(slicing: Slicing | None) -> str | None:
    return None if slicing is None else slicing.group


def sequence_before(bounds: Sequence[int], token: int) -> int:
    """The last sequence that begins before this token, or else the first."""
    return min(max(bisect.bisect_left(bounds, token) - 1, 0), len(bounds) - 2)


def to_device(values: Sequence[int], like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """The host does not wait for the GPU's earlier work, as it would in `like.new_tensor`."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(like.device, non_blocking=True)


@operator
def own_sequences(like: Tensor, whole: Tensor, T: int, group: str) -> tuple[Tensor, Tensor]:
    """The bounds of this rank's sequences within its slice, and their numbers in the whole."""
    if is_traced(like):
        count = unknown_size()
        return like.new_empty(count + 1, dtype=whole.dtype), like.new_empty(count, dtype=torch.int64)
    (rank, ranks), bounds = rank_and_count(group), whole.tolist()
    read_lengths(whole, total=ranks * T)
    first = sequence_before(bounds, rank * T)
    last = len(bounds) - 2 if rank == ranks - 1 else sequence_before(bounds, (rank + 1) * T)
    own = [min(max(bound - rank * T, 0), T) for bound in bounds[first : last + 2]]
    return to_device(own, like, whole.dtype), torch.arange(first, last + 1, device=like.device)


def _count_ending(numbers: Tensor, B: int, group: str) -> int:
    """How many of this rank's sequences end with it. The others go on to the next."""
    rank, ranks = rank_and_count(group)
    return len(numbers) if rank == ranks - 1 else len(numbers) - B


@operator
def share_finals(o: Tensor, own: Tensor, numbers: Tensor, N: int, group: str) -> tuple[Tensor, Tensor]:
    """A copy of `o`, and every sequence's final state.

    With `o` passing through, the backward runs even on a rank whose loss ignores the states. The others wait for it.
    """
    finals = own.new_zeros(N, *own.shape[1:])
    if not is_traced(own):
        ending = _count_ending(numbers, len(o), group)
        finals[numbers[:ending]] = own[:ending]
        sum_over_ranks(finals, group)
    return o.clone(), finals


@operator
def share_finals_backward(dfinals: Tensor, numbers: Tensor, B: int, group: str) -> Tensor:
    if is_traced(dfinals):
        return dfinals.new_empty(numbers.shape[0], *dfinals.shape[1:])
    total = dfinals.clone(memory_format=torch.contiguous_format)
    sum_over_ranks(total, group)
    own = total[numbers]
    own[_count_ending(numbers, B, group) :] = 0
    return own


@share_finals.backward(saving=["numbers"], outputs=["copy", "finals"])
def share_finals_gradients(call: Call, do: Tensor | None, dfinals: Tensor | None) -> dict[str, Tensor]:
    if dfinals is None:
        dfinals = call.numbers.new_zeros(call.finals.shape, dtype=call.finals.dtype)
    gradients = {"own": share_finals_backward(dfinals, call.numbers, call.o.shape[0], call.group)}
    return gradients if do is None else gradients | {"o": do}


@operator
def keep_in_graph(result: Tensor) -> None:
    """`torch.compile` drops the steps whose results this rank does not use, but the other ranks wait for those."""


keep_in_graph.registered.register_effect(torch.library.EffectType.ORDERED)


def _agreed_bounds(name: str, arguments: dict[str, Any], roles: Roles, group: str) -> Tensor | None:
    """Checks the call against the other ranks', and then what a slice is found from. Returns the host's bounds."""
    tokens, cu_seqlens = arguments[roles.tokens], arguments["cu_seqlens"]
    whole = require_same_call(name, arguments, tokens, group)
    require_tensor(roles.tokens, tokens, "B T ...")
    if cu_seqlens is None:
        return None
    require_cu_seqlens(cu_seqlens)
    if not cu_seqlens.is_cpu:
        require_cu_seqlens(cu_seqlens, tokens.device)
    return whole


def _own_rows(name: str, initial: Tensor, numbers: Tensor, N: int) -> Tensor:
    require_tensor(name, initial, "N ...", device=numbers.device)
    if initial.shape[0] != N:
        raise ValueError(f"{name} has shape {list(initial.shape)}; expected a row for each of the {N} sequences")
    return initial.index_select(0, numbers)


def _on_own_slice(function: Callable[..., Any], arguments: dict[str, Any], roles: Roles, process_group: Any) -> Any:
    group: Any = group_name(process_group)
    whole = _agreed_bounds(function.__name__, arguments, roles, group)
    tokens, initial = arguments[roles.tokens], arguments[roles.initial]
    N = tokens.shape[0] if whole is None else whole.shape[0] - 1
    if N == 0 or process_group.size() == 1:  # nothing crosses
        bounds = None if whole is None else whole.to(tokens.device, non_blocking=True)
        return function(**{**arguments, "cu_seqlens": bounds})

    own: dict[str, Any] = {"process_group": Slicing(group, whole)}
    if whole is None:
        numbers = torch.arange(N, device=tokens.device)
    else:
        own["cu_seqlens"], numbers = own_sequences(torch.empty(0, device=tokens.device), whole, tokens.shape[1], group)
        own[roles.initial] = None if initial is None else _own_rows(roles.initial, initial, numbers, N)
    result = function(**{**arguments, **own})
    if arguments[roles.keep_final]:
        o, final = result
        if wants_gradient(o):
            result = share_finals(o, final, numbers, N, group)
        else:
            result = o, share_finals(o[:, :0], final, numbers, N, group)[1]
    if torch.compiler.is_compiling():
        for each in result if isinstance(result, tuple) else [result]:
            if each is not None:
                keep_in_graph(each.detach())
    return result


def sliced(
    tokens: str, initial: str = "initial_state", keep_final: str = "output_final_state"
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorates a function that has `cu_seqlens`, the keyword `process_group`, and these parameters.

    With a group, the ranks' calls are compared. The function then gets the bounds and the initial states of this
    rank's own sequences, and a `Slicing` in place of the group. Its final states are exchanged for the whole's.
    """
    roles = Roles(tokens, initial, keep_final)

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def on_any_slice(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            if keywords.get("process_group") is None:
                return function(*args, **keywords)
            try:
                bound = signature.bind(*args, **keywords)
            except TypeError as error:
                tell_other_ranks(error, keywords["process_group"], [*args, *keywords.values()])
                raise
            bound.apply_defaults()
            arguments = dict(bound.arguments)
            process_group = arguments.pop("process_group")
            return _on_own_slice(function, arguments, roles, process_group)

        return on_any_slice

    return decorate
