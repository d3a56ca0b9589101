# Extracted from chapters/2_linear_attention/10_gla_operators.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. GLA's operators, by chunks and token by token."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.halves import weights_by_halves
from fla_book.checks.recurrences.linear.backward import HEAD_SIZES, assert_gradients_match, attention_example
from fla_book.checks.recurrences.linear.forward import DECAYS, with_decays
from fla_book.checks.recurrences.linear.gla.forward import gla_inputs
from fla_book.ops.recurrences.linear.gla.backward import Gla
from fla_book.ops.recurrences.linear.gla.operators import chunk_gla, fused_recurrent_gla, fused_recurrent_gla_ref
from fla_book.ops.recurrences.linear.gla.operators import fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref
from fla_book.ops.recurrences.linear.gla.operators import gla_by_chunks
from fla_book.ops.recurrences.linear.gla.reference import chunk_gla_ref
from fla_book.ops.recurrences.states import turned
from fla_book.runtime import contiguous

FEATURE_HEADS = [*HEAD_SIZES, (256, 512)]


@lab.check(
    lab.case(shape=(2, 20, 1, 40, 18), scale=0.3),
    lab.case(shape=(1, 70, 1, 64, 128), dtype=BF16, g_dtype=BF16),
    lab.case(shape=(1, 38, 2, 16, 12), dtype=FP16, lengths=[0, 33, 3], group=2),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16) for K, V in FEATURE_HEADS),
    *(
        lab.full_size(shape=(1, 400, 16, K, V), dtype=BF16, g_dtype=BF16, lengths=[130, 0, 270], group=2)
        for K, V in FEATURE_HEADS
    ),
    *(lab.full_size(shape=(1, 8200, 1, K, V), dtype=BF16) for K in (64, 128) for V in (64, 128, 256)),
    lab.full_size(shape=(1, 2100, 32, 128, 128), dtype=BF16, g_dtype=BF16),
    *(lab.full_size(shape=(1, 200, 16, K, K), dtype=dtype) for K in (64, 128, 256) for dtype in (FP16, FP32)),
)
def gla_matches_reference(g_dtype: torch.dtype = FP32, **options: Any) -> None:
    inputs = gla_inputs(**options)
    assert_gradients_match(chunk_gla, chunk_gla_ref, inputs | {"g": inputs["g"].to(g_dtype)})


@lab.check(*(lab.full_size(decays=each) for each in (DECAYS[0], *DECAYS[2:])), lab.case(decays=DECAYS[3], T=66, K=64))
def tuned_gla_takes_any_decay(decays: tuple[float, ...], T: int = 200, K: int = 128) -> None:
    assert_gradients_match(chunk_gla, chunk_gla_ref, with_decays(gla_inputs((1, T, 1, K, K), BF16), decays))


@lab.check(lab.case(lengths=[33, 0, 2]))
def gla_passes_gradcheck(lengths: list[int]) -> None:
    lab.assert_gradcheck(chunk_gla, **gla_inputs((1, 35, 1, 3, 2), torch.float64, lengths))


@lab.check(lab.case(shape=(2, 36, 1, 8, 5)), lab.case(shape=(1, 70, 1, 4, 6), lengths=[0, 3, 65]))
def gla_runs_in_segments(**options: Any) -> None:
    def in_segments(q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor, **others: Any) -> Any:
        gla = Gla(k.shape[3] ** -0.5, keep_final=True, segment=32)
        return gla_by_chunks(q, k, v, g, initial_state, others["cu_seqlens"], gla)[:2]

    assert_gradients_match(in_segments, chunk_gla_ref, gla_inputs(**options))


@lab.check(
    lab.case(shape=(1, 5, 2, 8, 5), group=2),
    lab.case(shape=(1, 5, 1, 8, 8), state_v_first=True),
    lab.case(shape=(1, 5, 1, 4, 258)),
    lab.case(shape=(2, 5, 1, 4, 3), initial_state=None),
    *(lab.full_size(shape=(16, 5, 8, K, K), dtype=BF16, state_v_first=K == 128) for K in (64, 128, 256)),
)
def gla_decodes(**options: Any) -> None:
    inputs = gla_inputs(**options)
    g = inputs.pop("g")
    decode = in_pieces(fused_recurrent_gla, [1, 0, 4], ["q", "k", "v", "gk"], "initial_state")
    assert_gradients_match(decode, fused_recurrent_gla_ref, inputs | {"gk": g})
    assert_gradients_match(fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref, inputs | {"g": g[..., -1]})


def feature_example(sample: lab.Sample) -> dict[str, Any]:
    group = sample.choose(1, 1, 2) if sample.H < 32 else 1
    arguments = attention_example(sample, group)
    logits = sample.tokens(group * sample.H, arguments["k"].shape[3])
    arguments["g"] = sample.adjusted(logits, lambda x: -x.sigmoid() / 8)
    if sample.choose(False, True):
        arguments |= {"initial_state": contiguous(turned(arguments["initial_state"], True)), "state_v_first": True}
    return arguments


@lab.example(chunk_gla, chunk_gla_ref, roundings=4, chunkwise=True)
def gla_example(sample: lab.Sample) -> dict[str, Any]:
    return feature_example(sample)


@lab.example(fused_recurrent_gla, fused_recurrent_gla_ref, roundings=4, stepwise=True, chunkwise=True)
def gla_steps_example(sample: lab.Sample) -> dict[str, Any]:
    return {"gk" if name == "g" else name: value for name, value in feature_example(sample).items()}


@lab.example(fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref, roundings=4, stepwise=True, chunkwise=True)
def simple_gla_steps_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = attention_example(sample)
    return arguments | {"g": sample.choose(arguments["g"], None)}


def gla_by_matrices(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """The chunked form in PyTorch, as a reference that is quick enough for long sequences."""
    pieces = [each.transpose(1, 2).split(64, dim=2) for each in (q * q.shape[3] ** -0.5, k, v, g)]
    S, outputs = v.new_zeros(k.shape[3], v.shape[3]), []
    for q_c, k_c, v_c, g_c in zip(*pieces, strict=True):
        G, whole = g_c.cumsum(2), g_c.sum(2, keepdim=True)
        outputs.append((G.exp() * q_c) @ S + weights_by_halves(q_c, k_c, g_c) @ v_c)
        S = whole.exp().mT * S + ((whole - G).exp() * k_c).mT @ v_c
    return torch.cat(outputs, dim=2).transpose(1, 2)


@lab.check()
def gla_matrices_match_reference() -> None:
    q, k, v, g, *_ = gla_inputs((1, 70, 2, 8, 5), torch.float64).values()
    lab.assert_close(gla_by_matrices(q, k, v, g), chunk_gla_ref(q, k, v, g)[0])


LONG_VARIANTS: Any = {
    "packed sequences": {"packed": True},
    "an odd length": {"T": 8192 + 29},
    "ten times the length": {"T": 81920},
}


@lab.benchmark(
    "GLA, forward and backward, 1 × T × 32 × 128",
    sizes=[512, 2048, 8192, 32768],
    target=lab.FasterThan(1.5, "fla"),
    variants=LONG_VARIANTS,
)
def gla_speed(T: int = 8192, packed: bool = False) -> lab.Workload:
    q, k, v, logits = (lab.randn(1, T, 32, 128, dtype=BF16) for _ in range(4))
    inputs = {"q": q, "k": k, "v": v, "g": torch.nn.functional.logsigmoid(logits) / 16}
    inputs |= {"cu_seqlens": lab.bounds_of(lab.mixed_lengths(T))} if packed else {}
    peers = lab.installed_peer("fla.ops", "chunk_gla")
    return lab.Workload(chunk_gla, gla_by_matrices, inputs, 14 * v.nbytes, backward=True, peers=peers)
