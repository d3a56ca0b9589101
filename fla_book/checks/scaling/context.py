# Extracted from chapters/6_models/09_context_parallelism.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. One sequence on several devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.layers.causal_conv import conv_inputs
from fla_book.checks.layers.gated_deltanet import PACKED, rule_workload
from fla_book.checks.recurrences.delta.chunk import model_inputs
from fla_book.checks.recurrences.delta.forward import delta_inputs
from fla_book.checks.recurrences.delta.kda.wy import kda_inputs
from fla_book.checks.recurrences.dplr.forward import dplr_inputs
from fla_book.checks.recurrences.linear.forward import attention_inputs
from fla_book.checks.recurrences.linear.gla.forward import gla_inputs
from fla_book.checks.recurrences.linear.ssd.reference import mamba_inputs
from fla_book.lab.gradients import outputs_of, random_upstream
from fla_book.ops.layers.causal_conv import causal_conv1d, causal_conv1d_ref
from fla_book.ops.layers.token_shift import token_shift, token_shift_ref
from fla_book.ops.recurrences.delta.chunk import chunk_gated_delta_rule
from fla_book.ops.recurrences.delta.kda.operators import chunk_kda
from fla_book.ops.recurrences.delta.kda.reference import chunk_kda_ref
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.dplr.chunk import chunk_rwkv7
from fla_book.ops.recurrences.dplr.reference import chunk_rwkv7_ref
from fla_book.ops.recurrences.linear.gla.operators import chunk_gla
from fla_book.ops.recurrences.linear.gla.reference import chunk_gla_ref
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.linear.ssd.operators import chunk_simple_gla, mamba_chunk_scan_combined
from fla_book.ops.recurrences.linear.ssd.reference import mamba_chunk_scan_combined_ref
from fla_book.runtime import gather_ranks

MAP_BYTES = 32 * 128 * (128 + 128) * 4


def own_slice(whole: Tensor, group: Any) -> Tensor:
    return whole.tensor_split(group.size(), dim=1)[group.rank()]


def mamba_on_heads(shape: tuple[int, ...], dtype: torch.dtype, lengths: Any, has: str = "D initial_states") -> Any:
    B, T, H, K, V = shape
    return mamba_inputs((B, T, H, V, max(H // 16, 1), K), dtype, lengths, has)


def conv_on_heads(shape: tuple[int, ...], dtype: torch.dtype, lengths: Any, **options: Any) -> Any:
    B, T, H, K, _ = shape
    return conv_inputs((B, T, H * K), dtype=dtype, lengths=lengths, **options)


def shift_on_heads(shape: tuple[int, ...], dtype: torch.dtype, lengths: Any) -> Any:
    inputs = conv_on_heads(shape, dtype, lengths)
    cache = inputs["initial_state"][..., 0]
    return {"x": inputs["x"], "cu_seqlens": inputs["cu_seqlens"], "cache": cache, "output_cache": True}


OPERATORS: dict[str, tuple[Any, Any, Any]] = {
    "linear attention": (chunk_simple_gla, chunk_simple_gla_ref, attention_inputs),
    "Mamba-2": (mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, mamba_on_heads),
    "GLA": (chunk_gla, chunk_gla_ref, gla_inputs),
    "Gated DeltaNet": (chunk_gated_delta_rule, chunk_gated_delta_rule_ref, model_inputs),
    "KDA": (chunk_kda, chunk_kda_ref, kda_inputs),
    "RWKV-7": (chunk_rwkv7, chunk_rwkv7_ref, dplr_inputs),
    "convolution": (causal_conv1d, causal_conv1d_ref, conv_on_heads),
    "token shift": (token_shift, token_shift_ref, shift_on_heads),
}
PER_TOKEN = frozenset(["q", "k", "v", "g", "beta", "r", "w", "a", "b", "x", "dt", "B", "C", "z", "seq_idx", "residual"])


class Whole(NamedTuple):
    function: Callable[..., Any]
    inputs: dict[str, Any]
    upstream: list[Tensor]
    exact: dict[str, Tensor]


def on_one_rank(name: str, dtype: torch.dtype = FP32, lengths: Any = None, changes: Any = None, **sizes: Any) -> Whole:
    function, reference, make = OPERATORS[name]
    inputs = make(dtype=dtype, lengths=lengths, **sizes) | (changes or {})
    upstream = random_upstream(outputs_of(reference(**inputs)))
    return Whole(function, inputs, upstream, lab.evaluate_exactly(reference, inputs, upstream))


def own_inputs(inputs: dict[str, Any], group: Any) -> dict[str, Any]:
    own = {name: own_slice(each, group) for name, each in inputs.items() if name in PER_TOKEN and each is not None}
    return inputs | own | {"process_group": group}


def on_all_ranks(whole: Whole, group: Any) -> dict[str, Tensor]:
    """The results of the whole, from those of each rank."""
    do, *dfinal = whole.upstream
    shares = [each / (group.size() - 1) if group.rank() else None for each in dfinal]
    results = lab.evaluate(whole.function, own_inputs(whole.inputs, group), [own_slice(do, group), *shares])
    for name, own in results.items():
        if name in ("output", "output 0") or name.split()[-1] in PER_TOKEN:
            results[name] = torch.cat(list(gather_ranks(own, group.group_name)), dim=1)
        elif name.startswith("gradient"):
            results[name] = own.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(results[name], group=group)
    return results


def assert_equals_whole(whole: Whole, group: Any) -> None:
    results, dtype = on_all_ranks(whole, group), whole.upstream[0].dtype
    assert results.keys() == whole.exact.keys()
    for name, exact in whole.exact.items():
        ours, exact = (each.flatten(1) if each.ndim == 3 else each for each in (results[name], exact))
        lab.assert_close(ours, exact, dtype=ours.dtype, tolerance=4 * lab.TOLERANCES[dtype], name=name)


RULES = list(OPERATORS)[:6]


@lab.check(
    *(lab.case(name=name, ranks=3, shape=(1, 15, 1, 6, 4), lengths=[2, 8, 0, 3]) for name in OPERATORS),
    lab.case(name="Gated DeltaNet", ranks=2, shape=(2, 70, 2, 8, 4), group=2, as_models_call=True),
    lab.case(name="convolution", ranks=4, shape=(2, 8, 1, 5, 5)),
    *(lab.full_size(name=name, ranks=3, shape=(1, 600, 16, 128, 128), dtype=BF16, lengths=[70, 500]) for name in RULES),
    *(lab.full_size(name=name, ranks=3, shape=(1, 600, 16, 256, 256), dtype=BF16) for name in RULES),
    lab.full_size(name="Gated DeltaNet", ranks=3, shape=(1, 600, 16, 192, 192), dtype=BF16),
    lab.full_size(name="Gated DeltaNet", ranks=2, shape=(1, 16384, 1, 128, 128), dtype=BF16),
    lab.full_size(name="convolution", ranks=3, shape=(1, 600, 16, 128, 128), dtype=BF16, lengths=[199, 3, 390]),
)
def slices_match_the_whole(ranks: int, **case: Any) -> None:
    lab.on_ranks(ranks, functools.partial(assert_equals_whole, on_one_rank(**case)))


@lab.check(lab.case(T=3), lab.case(T=40))
def a_rank_sends_two_maps(T: int) -> None:
    inputs = delta_inputs((1, T, 1, 8, 4), output_final_state=False)
    with lab.lone_rank(1, 3) as group:
        lab.evaluate(chunk_gated_delta_rule, inputs | {"process_group": group}, [inputs["v"]])
    assert group.sent[1:] == [8 * (4 + 8) * 4] * 2


def slice_workloads() -> dict[str, Callable[[], tuple[Any, dict[str, Any]]]]:
    def delta(**shape: Any) -> tuple[Any, dict[str, Any]]:
        return chunk_gated_delta_rule, dict(rule_workload(True, **shape).arguments)

    def other(name: str, *heads: int, **changes: Any) -> tuple[Any, dict[str, Any]]:
        function, _, make = OPERATORS[name]
        inputs = make((1, 32768, *heads), dtype=BF16, lengths=None)
        stateless = {name: each for name, each in inputs.items() if "state" not in name and name != "residual"}
        return function, stateless | changes

    return {
        "Gated DeltaNet, 16/32": lambda: delta(lengths=[32768]),
        "Gated DeltaNet, 16/32, packed": lambda: delta(lengths=PACKED),
        "Gated DeltaNet, 2/8": lambda: delta(lengths=[32768], heads=(2, 8)),
        "linear attention, 32 × 128": lambda: other("linear attention", 32, 128, 128),
        "Mamba-2, 128 × 64": lambda: other("Mamba-2", 128, 128, 64),
        "GLA, 32 × 128": lambda: other("GLA", 32, 128, 128),
        "KDA, 32 × 128": lambda: other("KDA", 32, 128, 128),
        "RWKV-7, 64 × 64": lambda: other("RWKV-7", 64, 64, 64, lower_bound=-0.61),
        "convolution, 8,192": lambda: other("convolution", 64, 128, 128),
    }


def as_one_rank(function: Any, inputs: dict[str, Any], group: Any) -> Any:
    """Every slice of the whole has these bounds, and a sequence crosses from each into the next."""
    own, T, whole = inputs["cu_seqlens"], 32768, None
    if own is not None:
        inner = [rank * T + bound for rank in range(group.size()) for bound in own[1:-1].tolist()]
        whole = torch.tensor([0, *inner, group.size() * T], dtype=own.dtype, device="cpu")
    return lambda **arguments: function(**arguments | {"cu_seqlens": whole}, process_group=group)


def time_own_work(function: Any, inputs: dict[str, Any]) -> dict[str, dict[str, float]]:
    with lab.lone_rank(4, 8) as of_8, lab.lone_rank(32, 64) as of_64:
        ranks = {f"of {each.size()}": as_one_rank(function, inputs, each) for each in (of_8, of_64)}
        forward = lab.Workload(function, function, inputs, 0, alternatives=ranks)
        both = dataclasses.replace(forward, backward=True)
        timed = {"forward": lab.contest(forward)["ms"], "f+b": lab.contest(both)["ms"]}
        timed["f+b, host ahead"] = lab.with_host_ahead(both)
    return {passes: {"alone": ms.pop("fla_book")} | ms for passes, ms in timed.items()}


@lab.experiment("A rank's own work against the same slice alone, 32,768 tokens")
def own_work_of_a_rank() -> dict[str, Any]:
    timed = {name: time_own_work(*make()) for name, make in slice_workloads().items()}
    # Naming the operators ties the record to their code, so that it shows when they have changed.
    named = chunk_simple_gla, mamba_chunk_scan_combined, chunk_gla, chunk_kda, chunk_rwkv7, causal_conv1d
    return {"operators": [each.__name__ for each in (chunk_gated_delta_rule, *named)], "ms": timed}
