# Extracted from chapters/2_linear_attention/16_mamba2_decoding.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. One step of Mamba or Mamba-2, in place."""

from typing import Any

import torch

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.linear.ssd.reference import mamba_inputs
from fla_book.ops.recurrences.linear.ssd.decoding import selective_state_update, selective_state_update_ref
from fla_book.ops.recurrences.linear.ssd.reference import mamba_chunk_scan_combined_ref
from fla_book.runtime import recorded_launches


def token_inputs(sequences: int, H: int, P: int, G: int, N: int, dtype: torch.dtype = FP32) -> dict[str, Any]:
    """As a layer of Mamba-2 passes them: slices of a projection, and expanded parameters."""
    layer = mamba_inputs((sequences, 1, H, P, G, N), dtype)
    token = {"state": layer["initial_states"], "x": layer["x"][:, 0], "dt": layer["dt"].mT.expand(-1, -1, P)}
    token |= {"A": layer["A"][:, None, None].expand(-1, P, N), "B": layer["B"][:, 0], "C": layer["C"][:, 0]}
    return token | {name: layer[name][:, None].expand(-1, P) for name in ("D", "dt_bias")} | {"dt_softplus": True}


def first_mamba_inputs(sequences: int, P: int, N: int, dtype: torch.dtype) -> dict[str, Any]:
    (x, dt, z), (B, C) = lab.randn(3, sequences, P, dtype=dtype), lab.randn(2, sequences, N, dtype=dtype)
    state, A = lab.randn(sequences, P, N, dtype=dtype), -lab.randn(P, N).exp()
    A[::3, 1] = -torch.inf
    dt[0, ::2] = -torch.inf  # steps of zero
    return {"state": state, "x": x, "dt": dt.sigmoid(), "A": A, "B": B, "C": C, "z": z}


@lab.check(
    lab.case(sizes=(2, 4, 40, 2, 100), dtype=FP32),
    lab.case(sizes=(1, 2, 3, 1, 5), dtype=FP32, dt_softplus=False),
    lab.case(sizes=(2, 20, 6), dtype=BF16),
    lab.full_size(sizes=(16, 128, 64, 8, 128), dtype=BF16),
    lab.full_size(sizes=(16, 1536, 16), dtype=BF16),
)
def state_update_matches_reference(sizes: tuple[int, ...], dtype: torch.dtype, **changes: Any) -> None:
    make: Any = token_inputs if len(sizes) == 5 else first_mamba_inputs
    inputs = make(*sizes, dtype) | changes
    ours, plain = (lab.on_a_copy(each, "state") for each in (selective_state_update, selective_state_update_ref))
    lab.assert_matches_reference(ours, plain, join_scalars=True, **inputs)
    for actual, expected in zip(ours(**inputs), plain(**inputs), strict=True):
        lab.assert_close(actual, expected)


@lab.check()
def a_step_is_one_token_of_the_scan() -> None:
    token = token_inputs(2, H=4, P=3, G=2, N=5)
    x, B, C, dt = token["x"][:, None], token["B"][:, None], token["C"][:, None], token["dt"][:, None, :, 0]
    options: Any = {
        "D": token["D"],
        "dt_bias": token["dt_bias"][:, 0],
        "dt_softplus": True,
        "return_final_states": True,
    }
    y, state = mamba_chunk_scan_combined_ref(
        x, dt, token["A"][:, 0, 0], B, C, 1, initial_states=token["state"], **options
    )
    with recorded_launches() as launches:
        lab.assert_close(selective_state_update(**token), y[:, 0])
    lab.assert_close(token["state"], state)
    ((read, _, _, written, *_),) = (each.args for each in launches)
    assert written is token["state"]
    assert all(each is token.get(name) for name, each in read._asdict().items())


@lab.example(selective_state_update, selective_state_update_ref, roundings=2, stepwise=True, updates="state")
def state_update_example(sample: lab.Sample) -> dict[str, Any]:
    P, N = sample.choose((sample.D, sample.D), (sample.D, sample.D // 2 + 1), (sample.D // 2, sample.D))
    H, G = sample.choose(([], []), ([sample.H], [sample.H]), ([2 * sample.H], [sample.H]))
    arguments = {"state": sample.per_sequence(*H, P, N), "x": sample.per_sequence(*H, P)}
    arguments["dt"] = sample.adjusted(sample.per_sequence(*H, P), torch.sigmoid)
    arguments["A"] = sample.adjusted(sample.parameter(*H, P, N), lambda x: -x.sigmoid())
    arguments |= {"B": sample.per_sequence(*G, N), "C": sample.per_sequence(*G, N)}
    optional = {"D": sample.parameter(*H, P), "z": sample.per_sequence(*H, P), "dt_bias": sample.parameter(*H, P)}
    chosen = {name: sample.choose(None, value) for name, value in optional.items()}
    return arguments | chosen | {"dt_softplus": sample.choose(False, True)}


@lab.benchmark("One step of Mamba-2, B × 128 × 64, with states of 128", sizes=[1, 16, 256], decodes=True)
def mamba2_decoding_speed(B: int = 256) -> lab.Workload:
    inputs = token_inputs(B, 128, 64, 8, 128, BF16)
    peers = lab.installed_peer("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
    return lab.Workload(
        selective_state_update, selective_state_update_ref, inputs, 2 * inputs["state"].nbytes, peers=peers
    )
