# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Chunked RWKV-7
#
# **Needs:** [Back through the DPLR rule](06_dplr_backward.py).
#
# This chapter gives the chunked kernels their public face, tries every configuration that we ship, and measures what it
# all came to.

# %%
import itertools
import math
from typing import Any

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.dplr.backward import assert_wholes_match
from fla_book.checks.recurrences.dplr.forward import (
    SPEED_LENGTHS,
    SPEED_VARIANTS,
    dplr_inputs,
    dplr_workload,
    rwkv7_speed_inputs,
)
from fla_book.checks.recurrences.linear.backward import assert_gradients_match, attention_example
from fla_book.checks.recurrences.linear.forward import with_decays
from fla_book.lab.reports import table
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence
from fla_book.ops.recurrences.dplr.backward import dplr
from fla_book.ops.recurrences.dplr.forward import Dplr, limit_and_hint
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_recurrent_rwkv7
from fla_book.ops.recurrences.dplr.reference import chunk_dplr_delta_rule_ref, chunk_rwkv7_ref
from fla_book.ops.recurrences.states import returned_state, turned
from fla_book.runtime import (
    by_narrow_heads,
    group_of,
    jit,
    operator,
    require_flag,
    require_number,
    sliced,
    wants_gradient,
)

# %% [markdown]
# ## The functions
#
# Forward and backward together are three launches: the chain, the same chain in reverse, and the gradients of all the
# chunks at once. If a sequence is cut into segments, each chain takes several.

# %% tags=["figure"]
lab.draw_flow(
    "The forward saves X, u and the states; the reverse adds du and the states' gradients; the last launch uses them",
    [
        [lab.Step("dplr_chunk_kernel gives o", 0, 6, 0, {3: "q, k, v, a, b, w"})],
        [lab.Step("In reverse, it gives dv", 3.4, 10, 1, {4.7: "X", 8: "do"})],
        [lab.Step("dplr_chunk_bwd_inputs_kernel gives dq, dk, da, db, dw", 0, 10, 2, {1.5: "u, S", 6.5: "du, dS"})],
    ],
)

# %% [markdown]
# The arguments are checked as for [the recurrence](01_dplr_recurrent.py). The two halves of a stack are loaded
# together, so the readers and writers take the dtype of $v$. The decays keep theirs, since many models make them in
# `float32` on purpose.


# %% fold="The checks of the arguments, and the call" tags=["ops"] module="recurrences.dplr.chunk"
def checked_dplr(
    keys: dict[str, Tensor],
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    keep_final: bool,
    lower_bound: float | None,
    v_first: bool,
    group: str | None,
) -> tuple[Tensor, Tensor | None]:
    """`keys` are q, k, a, b and w, under the caller's names."""
    require_recurrence(keys, v, initial, cu_seqlens, v_first=v_first)
    require_flag("output_final_state", keep_final)
    if lower_bound is not None and not (isinstance(lower_bound, float) and lower_bound == -math.inf):
        lower_bound = require_number("lower_bound", lower_bound, at_most=0)
    shared = list(keys.values())
    saving = any(map(wants_gradient, (*shared, v, initial)))
    hint = None if v.dtype == torch.float64 else lower_bound  # hinted float64 can crash Triton 3.6's assembler
    options = Dplr(default_scale(scale, shared[0].shape[3]), *limit_and_hint(hint), keep_final, saving, group=group)

    def recurrence(q: Tensor, k: Tensor, a: Tensor, b: Tensor, w: Tensor, v: Tensor, initial: Tensor | None) -> Any:
        q, k, a, b = (each.to(v.dtype) for each in (q, k, a, b))
        return dplr(q, k, v, a, b, w, initial, cu_seqlens, options)

    o, final = by_narrow_heads(recurrence, shared, v, turned(initial, v_first))
    return o, returned_state(final, keep_final, v_first)


# %% [markdown]
# The two functions differ only in their arguments' names and order, and in the default scale. `sliced` lets them take a
# `process_group`, for [several devices](../6_models/09_context_parallelism.py).


# %% tags=["api"] module="recurrences.dplr.chunk"
@sliced("v")
def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """The DPLR rule, by chunks: for each token `S ← diag(exp gk) S + b (aᵀS) + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H, K]`, with K at most 256. So are `k`, `a` and `b`. All four are rounded to the dtype of `v`.
        v: `[B, T, H, V]`.
        gk: Shaped like `q`: the natural logarithm of the decay factor, from 0 to −inf. It keeps its own dtype.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        lower_bound: A promise that no decay is below this. From −1 up it saves time. If the promise is broken, each
            result is still right, or else NaN.
        state_v_first: Both states are `[N, H, V, K]`.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    keys = {"q": q, "k": k, "a": a, "b": b, "gk": gk}
    options = scale, output_final_state, lower_bound, state_v_first, group_of(process_group)
    return checked_dplr(keys, v, initial_state, cu_seqlens, *options)


@sliced("v")
def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_dplr_delta_rule(r, k, v, a, b, w, ...)`, with a default scale of 1.

    In an RWKV-7 model, `a` is `-kk`, `b` is `kk` times the rate, and `w` is the logarithm of the decay factor. That
    is never below −0.607, so pass `lower_bound=-0.61`.
    """
    keys = {"r": r, "k": k, "a": a, "b": b, "w": w}
    options = scale, output_final_state, lower_bound, state_v_first, group_of(process_group)
    return checked_dplr(keys, v, initial_state, cu_seqlens, *options)


# %% [markdown]
# ## Checks
#
# The kernels use `wgmma`, so [the compiler's work](../3_delta_rules/07_delta_gradients.py#When-the-compiler-is-wrong)
# needs checking as well as ours. (They also met a fault in another part of the compiler, LLVM, which
# `fla_book.runtime.compiler` works around.) On a GPU, every tuned pair of head sizes runs in both 16-bit types, with
# the hint and without. In the cases with no hint, we plant some strong decays and some of $-\infty$, so that both
# branches run. Inference saves nothing, so it is compiled separately, and must agree.


# %% tags=["checks"] module="recurrences.dplr.chunk"
def assert_rwkv7_matches(hinted: bool = False, **options: Any) -> None:
    inputs = dplr_inputs(**options)
    if hinted:
        inputs |= {"w": inputs["w"] / 8, "lower_bound": -0.1}
    else:
        inputs["w"][:, :64] /= 8
        inputs["w"][:, 70:71, :, ::2], inputs["w"][:, 140:150, :, ::4] = -math.inf, -9
    assert_gradients_match(chunk_rwkv7, chunk_rwkv7_ref, inputs)
    o, _ = chunk_rwkv7(**inputs | {"v": inputs["v"].detach().requires_grad_()})
    lab.assert_close(chunk_rwkv7(**inputs)[0], o)


TUNED, HINTS = [(K, V) for K in (64, 128) for V in (64, 128, 256)], (False, True)
UNTUNED = [(16, 16), (32, 48), (100, 201), (256, 256)]


@lab.check(
    lab.case(shape=(1, 75, 1, 64, 64), dtype=BF16),
    lab.case(shape=(1, 33, 1, 128, 64), dtype=FP16, hinted=True),
    lab.case(shape=(1, 5, 1, 256, 20), initial_state=None, output_final_state=False),
    *(
        lab.full_size(shape=(1, 200, 16, K, V), dtype=dtype, hinted=hinted)
        for K, V in TUNED
        for dtype in (BF16, FP16)
        for hinted in HINTS
    ),
    *(lab.full_size(shape=(1, 200, 3, K, V), dtype=BF16, hinted=hinted) for K, V in UNTUNED for hinted in HINTS),
    *(lab.full_size(shape=(1, 200, 3, K, K)) for K in (16, 64, 128)),
    *(lab.full_size(shape=(1, 400, 3, K, K), dtype=BF16, lengths=[130, 0, 270]) for K in (64, 128)),
)
def rwkv7_matches_reference(**options: Any) -> None:
    assert_rwkv7_matches(**options)


# %% [markdown]
# Long sequences with slow decays are where rounding errors have the most time to add up. With 64 heads these are taken
# whole, and with two they are cut into segments.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.check(
    *(lab.full_size(shape=(1, 4096, H, 64, 64), dtype=BF16, hinted=hinted) for H in (2, 64) for hinted in HINTS),
    *(
        lab.full_size(shape=(1, 4096, 2, K, V), dtype=BF16, hinted=hinted)
        for K, V in [(64, 128), (128, 64), (128, 128)]
        for hinted in HINTS
    ),
    *(lab.full_size(shape=(1, 4096, 2, 64, 64), dtype=FP16, hinted=hinted) for hinted in HINTS),
    lab.full_size(shape=(1, 12500, 2, 64, 64), dtype=BF16, lengths=[8500, 0, 4000]),
)
def rwkv7_stays_accurate(**options: Any) -> None:
    assert_rwkv7_matches(slowest=1e-4, **options)


# %% [markdown]
# A model that meets the same token again and again erases in the same direction each time, which is
# [the inverse's](../3_delta_rules/02_ut_transform.py) hardest input. There is then little left to erase, so $da$ and
# $db$ are small differences, and the first check below allows an error of 3%. The second does what a model does with a
# prompt: it reads that in pieces, and then hands the state to the recurrent kernel,
# [`fused_recurrent_rwkv7`](02_dplr_recurrent_backward.py).


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.check(lab.case(T=64), lab.full_size(T=1024))
def rwkv7_takes_a_repeated_key(T: int) -> None:
    inputs = dplr_inputs((1, T, 1, 64, 64), BF16, lower_bound=-0.61)
    a = inputs["a"][:, :1].expand(1, T, 1, 64)
    assert_wholes_match(chunk_rwkv7, inputs | {"a": a, "b": -a, "w": inputs["w"].float()}, tolerance=0.03)


def prompt_then_steps(initial_state: Tensor, **inputs: Any) -> Any:
    tokens = ["r", "w", "k", "v", "a", "b"]
    prompt, reply = ({name: inputs[name][:, part] for name in tokens} for part in (slice(20), slice(20, None)))
    read = in_pieces(chunk_rwkv7, [17, 0, 3], tokens, "initial_state")
    first, S = read(**inputs | prompt, initial_state=initial_state)
    rest, S = fused_recurrent_rwkv7(**inputs | reply, initial_state=S)
    return torch.cat([first, rest], dim=1), S


@lab.check()
def rwkv7_hands_over_its_state() -> None:
    assert_gradients_match(prompt_then_steps, chunk_rwkv7_ref, dplr_inputs((1, 23, 1, 8, 5)))


# %% [markdown]
# With keys in turn and a rate near 2, the chain [starts again by steps](05_dplr_rule.py#Ill-conditioned-chunks). Two
# keys fail the test of the gain, and 32 only that of errors that are kept. What the chain makes is then rounded only
# once. The other gradients still come from matmuls, a chunk at a time.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.check(
    lab.case(shape=(1, 40, 2, 8, 5), dtype=FP32, lengths=[4, 0, 36], scale=0.3),
    lab.case(shape=(1, 96, 1, 64, 64), dtype=BF16, lower_bound=-0.61),
    lab.case(shape=(1, 128, 1, 16, 2), dtype=BF16),
    lab.case(shape=(1, 128, 1, 64, 2), dtype=BF16, keys=32),
    *(lab.full_size(shape=(1, 4096, 2, K, K), dtype=BF16, keys=32) for K in (64, 128)),
    lab.full_size(shape=(1, 4096, 2, 64, 64), dtype=BF16, keys=32, lower_bound=-0.61),
    *(
        lab.full_size(shape=(1, 200, 16, K, V), dtype=dtype, **hint)
        for K, V, dtype in [(64, 64, BF16), (64, 64, FP16), (128, 128, BF16)]
        for hint in ({}, {"lower_bound": -0.61})
    ),
    lab.full_size(shape=(1, 4096, 2, 64, 64), dtype=BF16, lower_bound=-0.61),
)
def dplr_reflections_do_not_drift(keys: int = 2, **options: Any) -> None:
    inputs = dplr_inputs(**options)
    a = inputs["a"][:, :keys].repeat(1, options["shape"][1] // keys, 1, 1)
    inputs |= {"a": a, "b": -1.98 * a, "w": inputs["w"] / 1000}
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    ours, rounding = lab.evaluate(chunk_rwkv7, inputs, upstream), lab.TOLERANCES[a.dtype]
    for name, exact in lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream).items():
        is_from_a_chain = name in ("output 0", "output 1", "gradient of v", "gradient of initial_state")
        tolerance = rounding if is_from_a_chain else 8 * rounding
        lab.assert_close(ours[name].flatten(), exact.flatten(), dtype=ours[name].dtype, tolerance=tolerance, name=name)


# %% [markdown]
# Last, a false hint must leave every output and every gradient right or NaN, whether it is false by a little or by a
# lot. The least of these is still bounded. The greatest makes $X$ NaN, so the chain starts again by steps, which need
# no bound.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.check(*(lab.case(decay=decay) for decay in (-2, -30, -math.inf)))
def a_false_hint_is_never_plausible(decay: float) -> None:
    inputs = dplr_inputs((1, 40, 1, 8, 5), lower_bound=-0.61)
    inputs["w"][0, 20, 0, 3] = decay
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    results = lab.evaluate(chunk_rwkv7, inputs, upstream)
    for name, exact in lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream).items():
        ours = results[name]
        lab.assert_close(torch.where(ours.isnan(), exact.float(), ours), exact, dtype=FP32, name=name)
    assert results["output 1"].isnan().any() == (decay == -30)


# %%
lab.run(
    rwkv7_matches_reference,
    rwkv7_stays_accurate,
    rwkv7_takes_a_repeated_key,
    rwkv7_hands_over_its_state,
    dplr_reflections_do_not_drift,
    a_false_hint_is_never_plausible,
)

# %% [markdown]
# Both functions join the contract.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.example(chunk_dplr_delta_rule, chunk_dplr_delta_rule_ref, roundings=4, chunkwise=True)
def chunk_dplr_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = {name: value for name, value in attention_example(sample).items() if name != "g"}
    if sample.H >= 32 and sample.device.type == "cuda":  # or a test of 2³¹ elements would not fit on the GPU
        narrowed = [name for name in ("v", "initial_state") if arguments[name] is not None]
        arguments |= {name: arguments[name][..., :16].contiguous() for name in narrowed}
    a, b, w = (sample.tokens(*arguments["k"].shape[2:]) for _ in range(3))
    a = sample.adjusted(a, l2norm_ref)
    strength, lower_bound = sample.choose((1 / 16, -0.1), (1 / 16, None), (4 if w.itemsize > 2 else 1 / 4, None))
    b, w = sample.adjusted(b, lambda x: -a * x.sigmoid()), sample.adjusted(w, lambda x: -strength * x.sigmoid())
    return arguments | {"a": a, "b": b, "gk": w, "lower_bound": lower_bound}


@lab.example(chunk_rwkv7, chunk_rwkv7_ref, roundings=4, chunkwise=True)
def chunk_rwkv7_example(sample: lab.Sample) -> dict[str, Any]:
    arguments, names = chunk_dplr_example.arguments(sample), {"q": "r", "gk": "w"}
    return {names.get(name, name): value for name, value in arguments.items()}


# %% [markdown]
# ## Performance
#
# The size is a layer of a model with 7 billion parameters: 64 heads of 64, on 8 × 4,096 tokens. fla gets the same
# arguments as we do, the hint included.


# %% tags=["checks"] module="recurrences.dplr.chunk"
def against_fla(inputs: dict[str, Any], backward: bool = True) -> lab.Workload:
    return dplr_workload(chunk_rwkv7, inputs, backward, peers=lab.installed_peer("fla.ops.rwkv7", "chunk_rwkv7"))


VARIANTS = SPEED_VARIANTS | {"ten times the length": {"T": 40960}}


@lab.benchmark(
    "RWKV-7, forward, 8 × T × 64 × 64", sizes=SPEED_LENGTHS, target=lab.FasterThan(3.5, "fla"), variants=VARIANTS
)
def rwkv7_forward_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    return against_fla(rwkv7_speed_inputs(8, T, packed=packed), backward=False)


@lab.benchmark(
    "RWKV-7, forward and backward, 8 × T × 64 × 64",
    sizes=SPEED_LENGTHS,
    target=lab.FasterThan(4.2, "fla"),
    variants=VARIANTS | {"float16": {"dtype": FP16}},
)
def rwkv7_speed(T: int = 4096, **options: Any) -> lab.Workload:
    return against_fla(rwkv7_speed_inputs(8, T, **options))


# %%
lab.show(rwkv7_forward_speed)
lab.show(rwkv7_speed)

# %% [markdown]
# In both plots, from about 1,000 tokens on, our time is in proportion to the length, and about a quarter of fla's. fla
# has a launch for each stage of the algebra, and hands the scaled tensors and the four quarters of $W$ from one to the
# next through memory. That also explains the column of megabytes. In return its error is a little lower than ours.
# Packed sequences cost almost nothing here, since there are more programs than the GPU can run at once, and the short
# ones fill in behind the long.
#
# ### Without the hint
#
# Here the variants are other decays and other types. The strong decays are ten times the usual ones, so that no chunk
# is bounded. The resets come once in 1,000 tokens.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.benchmark(
    "RWKV-7 with no hint, forward and backward, 8 × T × 64 × 64",
    sizes=SPEED_LENGTHS[:3],
    target=lab.FasterThan(3, "fla"),
    variants=VARIANTS
    | {
        "strong decays": {"strength": 10},
        "resets": {"resets": True},
        "float16": {"dtype": FP16},
        "float32": {"dtype": FP32},
    },
)
def rwkv7_unhinted_speed(T: int = 4096, strength: float = 1, resets: bool = False, **options: Any) -> lab.Workload:
    inputs = rwkv7_speed_inputs(8, T, lower_bound=None, **options)
    inputs["w"] *= strength
    if resets:
        inputs["w"][:, 500::1000], inputs["a"][:, 500::1000] = -math.inf, 0
    return against_fla(inputs)


# %%
lab.show(rwkv7_unhinted_speed)

# %% [markdown]
# Deciding on the GPU takes about 7% longer than with the hint, and rare resets add little to that. With strong decays
# every chunk goes by halves, which doubles the time. That is still under half of fla's for the usual ones.
# `float16` takes about 1.8 times as long as `bfloat16`. It has three matmuls for one, and keeps $u$ and the states in
# `float32`. `float32` is not tuned, and takes nearly ten times as long as `bfloat16`.
#
# Speeds differ between versions of Triton, so we time training again on the oldest that we support.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.experiment("RWKV-7 on the oldest Triton")
def rwkv7_on_the_oldest() -> dict[str, Any]:
    return lab.headlines(rwkv7_speed, rwkv7_unhinted_speed)


# %%
Markdown(lab.beside_records(rwkv7_on_the_oldest))

# %% [markdown]
# ### One long sequence
#
# This is the case that [segments](../2_linear_attention/05_segments.py) were made for: one sequence with 16 heads. The
# plot has a logarithmic scale.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.benchmark(
    "RWKV-7, forward and backward, 1 × T × 16 × 64",
    sizes=[2048, 4096, 8192, 32768, 131072],
    target=lab.FasterThan(2, "fla"),
    variants=SPEED_VARIANTS | {"an odd length": {"T": 32771}, "ten times the length": {"T": 327680}},
)
def rwkv7_long_speed(T: int = 32768, packed: bool = False) -> lab.Workload:
    return against_fla(rwkv7_speed_inputs(1, T, H=16, packed=packed))


# %%
lab.show(rwkv7_long_speed)

# %% [markdown]
# From 4,096 tokens on, this sequence is cut into segments. Up to 8,192 the time is still the host's, for fla as for
# us, and cutting raises it, since it takes more launches. So at those lengths the cut can pay only if the host runs
# ahead of the GPU, or the step is in a CUDA graph. On longer sequences, the segments' triple work leaves us at about
# half the speed of a full batch.
#
# ### Other head sizes
#
# The model's width stays at 4,096, so larger heads are fewer. fla tunes itself for minutes at each new size, so we time
# it only at the two that models use.


# %% tags=["checks"] module="recurrences.dplr.chunk"
@lab.benchmark(
    "RWKV-7, forward and backward, 8 × 4,096 tokens, heads of K",
    sizes=[16, 32, 64, 128, 256],
    target=lab.NearPeer(1, "fla"),
)
def rwkv7_head_speed(K: int = 128) -> lab.Workload:
    inputs = rwkv7_speed_inputs(8, 4096, 4096 // K, K)
    return against_fla(inputs) if K in (64, 128) else dplr_workload(chunk_rwkv7, inputs, backward=True)


# %%
lab.show(rwkv7_head_speed)

# %% [markdown]
# Heads of 64 suit the design best. At 128, each state takes two programs that both make $W$, the stacks no longer fit
# in registers, and the saved states are twice as large. Smaller heads have less to do but miss `wgmma`. At 256 eight
# programs repeat one another's work, with chunks of 16: it is right, but slow.
#
# ### What each trick buys
#
# This table gathers the ladders of the last two chapters. Each line has the time before and after one change.


# %% tags=["figure"]
def rungs(benchmark, *names):
    ms = lab.recorded(benchmark).headline.ms
    return [f"{ms[before]:.2f} → {ms[after]:.2f}" for before, after in itertools.pairwise(names)]


forward = rungs(
    "dplr_speed", "token by token", "by halves", "+ wgmma", "+ one split", "+ no hoisting", "+ three stages", "fla_book"
)
both = rungs("dplr_backward_speed", "by halves", "+ one split", "fla_book")
tricks = {
    "Chunks of 16, by halves": (forward[0], ""),
    "Stacks of 64 rows, for `wgmma`": (forward[1], ""),
    "One split where the chunk is bounded": (forward[2], both[0]),
    "No hoisting": (forward[3], ""),
    "Three stages": (forward[4], ""),
    "The hint": (forward[5], both[1]),
    "Segments, on 4 × 32,768 × 4 × 64": (*rungs("stretch_speed", "whole", "fla_book"), ""),
}
Markdown(table(["Trick", "Forward, ms", "With the backward, ms"], [(name, *ms) for name, ms in tricks.items()]))

# %% [markdown]
# The first trick loses, taken alone, and no one of the others is enough to reach the target. With the backward pass,
# the largest gain is that of the one split, which comes from the algebra and not from tuning.
#
# ## Takeaways
#
# - A good notation is a kind of speed. Stacks gave the tiles their size, and let the backward reuse the forward kernel.
# - Count the passes first. They ruled out a separate launch for $W$ before we wrote it, and they say how much is left
#   to gain.
# - Let the common case be fast and the rare case be right, and choose between them where the data is.
#
# ## Exercises
#
# **1.** The reverse chain could make the other gradients as it goes, since it has $du$ and $dS'$ in hand. How many
# passes would that save, and what stands in the way?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The one launch would read the six inputs, $do$, $u$, $X$ and the states, and write six gradients. That is 16½ passes
# in place of 28½. But each of the two kernels is already short of registers. And $d\hat q$ and $d\hat k$ are sums over
# all the columns of the state, which for wider heads no one program holds.
#
# </details>
#
# **2.** A model's decays go down to −5. Is there any use in passing `lower_bound=-5`?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# No, and no harm. A hint counts only if it makes every chunk bounded, so this one is ignored, and the kernels decide
# chunk by chunk.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
inputs = with_decays(dplr_inputs((1, 20, 1, 8, 5)), (0, -5), "w")
assert torch.equal(chunk_rwkv7(**inputs, lower_bound=-5)[0], chunk_rwkv7(**inputs)[0])

# %% [markdown]
# **3.** Write a whole operator, which takes a few tokens into a state and returns only the final state. Its backward
# gets no states: it must *undo* each step, from the final state and the saved $u$. We
# [ruled that out](02_dplr_recurrent_backward.py#Getting-the-states-back) for strong decays, but RWKV-7's allow it for a
# few steps. $k$, $a$, $b$ and $w$ are `[N, T, K]`, $v$ and $u$ are `[N, T, V]`, and the states are `[N, K, V]`. $K$ and
# $V$ are powers of two, and both grids are `(N,)`. Here is the host code, which makes the operator from your two
# kernels.


# %%
def memorise_with(forward_kernel, backward_kernel):
    @operator
    def memorise(k: Tensor, v: Tensor, a: Tensor, b: Tensor, w: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
        (N, T, K), final, u = k.shape, S.new_empty(S.shape), v.new_empty(v.shape)
        tokens = tuple(each.contiguous() for each in (k, v, a, b, w))
        forward_kernel[(N,)](tokens, S.contiguous(), final, u, T, K, v.shape[2])
        return final, u

    @memorise.backward(saving=[*"kvabw", "final", "u"], outputs=["final"], by_products=["u"])
    def memorise_gradients(call, dfinal):
        (N, T, K), tokens = call.k.shape, tuple(each.contiguous() for each in call.values(*"kvabw"))
        gradients = tuple(each.new_empty(each.shape) for each in (*tokens, dfinal))
        backward_kernel[(N,)](tokens, call.final, call.u, dfinal.contiguous(), gradients, T, K, call.v.shape[2])
        return dict(zip("kvabwS", gradients, strict=True))

    return lambda k, v, a, b, w, S: memorise(k, v, a, b, w, S)[0]


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="Undo a step first: da and dw need the state from before it. The others need only dS.")
def memorise_matches_reference(forward_kernel, backward_kernel):
    def reference(k, v, a, b, w, S):
        tokens = (each[:, :, None] for each in (k, w, k, v, a, b))
        return chunk_rwkv7_ref(*tokens, 1.0, S[:, None], True)[1][:, 0]

    (k, a, b, w), v, S = lab.randn(4, 3, 5, 8) / 3, lab.randn(3, 5, 4), lab.randn(3, 8, 4)
    ours = memorise_with(forward_kernel, backward_kernel)
    lab.assert_matches_reference(ours, reference, tolerance=1e-4, k=k, v=v, a=a, b=b, w=-0.61 * w.sigmoid(), S=S)


# %% tags=["exercise"]
@jit
def my_forward_kernel(tokens, initial_ptr, final_ptr, u_ptr, T, K: tl.constexpr, V: tl.constexpr):
    k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = tokens
    # Load this program's state. For each token, read u, store it, and update the state. Store the final state.


@jit
def my_backward_kernel(tokens, final_ptr, u_ptr, dfinal_ptr, gradients, T, K: tl.constexpr, V: tl.constexpr):
    k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = tokens
    dk_ptr, dv_ptr, da_ptr, db_ptr, dw_ptr, dinitial_ptr = gradients
    # Load the final state and its gradient. For each token, from the last: take S back by a step, store the five
    # gradients, and take dS back too. Store what is left of dS.


memorise_matches_reference.attempt(my_forward_kernel, my_backward_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Subtracting the two writes leaves $e^w \odot S_{t-1}$, which is just what $dw$ needs. Dividing by $e^w$ then gives the
# state for $da$. Each step can magnify the rounding errors by $e^{0.61}$, so a longer sequence would need checkpoints,
# as RWKV-LM's kernel has.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def memorise_kernel(tokens, initial_ptr, final_ptr, u_ptr, T, K: tl.constexpr, V: tl.constexpr):
    k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = tokens
    n, i, j = tl.program_id(0), tl.arange(0, K)[:, None], tl.arange(0, V)[None, :]
    S = tl.load(initial_ptr + (n * K + i) * V + j)
    for t in range(n * T, n * T + T):
        key, value = t * K + i, t * V + j
        u = tl.sum(tl.load(a_ptr + key) * S, axis=0, keep_dims=True)
        tl.store(u_ptr + value, u)
        S = tl.exp(tl.load(w_ptr + key)) * S + tl.load(b_ptr + key) * u + tl.load(k_ptr + key) * tl.load(v_ptr + value)
    tl.store(final_ptr + (n * K + i) * V + j, S)


@jit
def memorise_backward_kernel(tokens, final_ptr, u_ptr, dfinal_ptr, gradients, T, K: tl.constexpr, V: tl.constexpr):
    k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = tokens
    dk_ptr, dv_ptr, da_ptr, db_ptr, dw_ptr, dinitial_ptr = gradients
    n, i, j = tl.program_id(0), tl.arange(0, K)[:, None], tl.arange(0, V)[None, :]
    S, dS = tl.load(final_ptr + (n * K + i) * V + j), tl.load(dfinal_ptr + (n * K + i) * V + j)
    for t in range(n * T + T - 1, n * T - 1, -1):
        key, value = t * K + i, t * V + j
        k, v, b, u = tl.load(k_ptr + key), tl.load(v_ptr + value), tl.load(b_ptr + key), tl.load(u_ptr + value)
        faded, factor = S - b * u - k * v, tl.exp(tl.load(w_ptr + key))
        S, du = faded / factor, tl.sum(b * dS, axis=0, keep_dims=True)
        tl.store(dk_ptr + key, tl.sum(dS * v, axis=1, keep_dims=True))
        tl.store(dv_ptr + value, tl.sum(k * dS, axis=0, keep_dims=True))
        tl.store(da_ptr + key, tl.sum(S * du, axis=1, keep_dims=True))
        tl.store(db_ptr + key, tl.sum(dS * u, axis=1, keep_dims=True))
        tl.store(dw_ptr + key, tl.sum(dS * faded, axis=1, keep_dims=True))
        dS = factor * dS + tl.load(a_ptr + key) * du
    tl.store(dinitial_ptr + (n * K + i) * V + j, dS)


memorise_matches_reference.verify(memorise_kernel, memorise_backward_kernel)

# %% [markdown]
# ## Sources
#
# - The rule is that of Bo Peng and others,
#   [RWKV-7 "Goose" with Expressive Dynamic State Evolution](https://arxiv.org/abs/2503.14456).
# - Johan Sokrates Wind's [`wind_rwkv`](https://github.com/johanwind/wind_rwkv) has a chunked RWKV-7 kernel in CUDA, for
#   `bfloat16` and lengths that are multiples of 16. It too saves a state for each chunk, in 16 bits.
# - The functions' names and arguments are [fla's](https://github.com/fla-org/flash-linear-attention).
