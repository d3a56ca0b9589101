# Extracted from chapters/5_layers_and_losses/08_mixing.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The six mixes."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.ops.rwkv7.mixing import MIXES, MixDtypes, fused_addcmul_rwkv7, mix, mix_backward, torch_addcmul_rwkv7


def mix_inputs(shape: tuple[int, ...], dtype: torch.dtype, mu_dtype: torch.dtype, J: int = 6) -> dict[str, Any]:
    mixes = {name: lab.randn(1, 1, shape[-1], dtype=mu_dtype) for name in MIXES[:J]}
    return {"hidden_states": lab.randn(*shape, dtype=dtype), "delta": lab.randn(*shape, dtype=dtype)} | mixes


@lab.check(
    lab.case(shape=(2, 37, 100)),
    lab.case(shape=(1, 5, 1100), J=5),
    lab.case(shape=(3, 4, 64), dtype=BF16),
    lab.case(shape=(7, 64), dtype=FP16, mu_dtype=FP16),
    lab.full_size(shape=(2, 65540, 3)),
    lab.full_size(shape=(16, 4096, 1024), dtype=BF16, mu_dtype=BF16),
    lab.full_size(shape=(3, 1001, 2560), dtype=BF16, J=5),
    lab.full_size(shape=(3, 1001, 40_001)),
)
def mixes_match_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, mu_dtype: torch.dtype = FP32, J: int = 6
) -> None:
    lab.assert_matches_reference(fused_addcmul_rwkv7, torch_addcmul_rwkv7, **mix_inputs(shape, dtype, mu_dtype, J))


@lab.check()
def mixes_pass_gradcheck() -> None:
    lab.assert_gradcheck(fused_addcmul_rwkv7, **mix_inputs((2, 3, 5), torch.float64, torch.float64))


@lab.check()
def mixes_leave_saved_outputs_alone() -> None:
    def after_tanh(function: Any) -> Any:
        return lambda hidden_states, delta, **mixes: function(hidden_states.tanh(), delta.tanh(), **mixes)

    inputs = mix_inputs((2, 5, 16), FP32, FP32)
    lab.assert_matches_reference(after_tanh(fused_addcmul_rwkv7), after_tanh(torch_addcmul_rwkv7), **inputs)


@lab.example(fused_addcmul_rwkv7, torch_addcmul_rwkv7)
def mix_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D
    mixes = {name: sample.parameter(*sample.choose((D,), (1, 1, D))) for name in MIXES[: sample.choose(5, 6)]}
    return {"hidden_states": sample.tokens(D), "delta": sample.tokens(D)} | mixes


class GradientsApart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs[1:])
        return mix(*inputs)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Any:
        delta, *mu = ctx.saved_tensors
        first: Any = None, *mu, *dy, MixDtypes(BF16, BF16, None)
        second: Any = delta, *mu, *dy, MixDtypes(None, None, BF16)
        (dx, ddelta, _), (_, _, dmu) = mix_backward(*first), mix_backward(*second)
        return dx, ddelta, *dmu[:, None, None]


SIZES, VARIANTS = [256, 1024, 4096, 16384], {"an odd length": {"T": 4099}, "ten times the length": {"T": 40960}}


def workload_of(function: Any, reference: Any, inputs: Any, passes: int, peers: Any, **more: Any) -> lab.Workload:
    least_bytes = passes * next(iter(inputs.values())).nbytes
    return lab.Workload(function, reference, inputs, least_bytes, backward=True, peers=peers, **more)


@lab.benchmark(
    "Six mixes, forward and backward, 16 × T × 1024",
    sizes=SIZES,
    target=lab.FasterThan(1.8),
    variants=VARIANTS,
    decodes=True,
)
def mix_speed(T: int = 4096) -> lab.Workload:
    inputs = mix_inputs((16, T, 1024), BF16, BF16)
    fla = lab.installed_peer("fla.ops.rwkv7.fused_addcmul", "fused_addcmul_rwkv7")
    peers = fla | lab.torch_peers(torch_addcmul_rwkv7)
    apart = {"gradients apart": lambda **arguments: GradientsApart.apply(*arguments.values())}
    return workload_of(fused_addcmul_rwkv7, torch_addcmul_rwkv7, inputs, passes=17, peers=peers, alternatives=apart)
