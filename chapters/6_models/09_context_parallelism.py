# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # One sequence on several GPUs
#
# **Needs:** [One driver, and long sequences](../2_linear_attention/05_segments.py);
# [Gated DeltaNet, as models call it](../3_delta_rules/08_gated_deltanet.py);
# [Back through the short convolution](../5_layers_and_losses/15_causal_conv_backward.py).
#
# A recurrence's state has a fixed size, but training also holds activations for every token. With a million tokens of a
# large model, those fit on no GPU. Sharing out the batch does not help, since this is one sequence. So we share out its
# tokens. That is called *context parallelism*, or sequence parallelism.
#
# You need only a CPU. Threads will play the GPUs' parts, and they run the same code as processes do.

# %%
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import triton.language as tl
from IPython.display import Markdown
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
from fla_book.lab.reports import table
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
from fla_book.runtime import gather_ranks, jit

# %% [markdown]
# ## The problem
#
# Each of $R$ processes, or [ranks](../5_layers_and_losses/05_log_sum_exp.py#Across-devices), has a GPU and a *slice* of
# $T$ tokens. The projections, the norms and the MLP take each token alone, so they need no change. Only the recurrence
# and the convolution look back, into another rank's slice.
#
# Each rank could wait for the state of the rank before. But then only one GPU would work at a time, as in the top half
# of the picture, where each row is a rank and time runs to the right. We want the bottom half.

# %% tags=["figure"]
lab.draw_boxes(
    "Four ranks over time. Passing the state on, they work in turn. Finding maps first, they work together",
    {
        "Passing the state on": [lab.Boxes(["run"], 1, width=2), lab.Boxes([""] * 3, width=2)],
        **{
            " " * rank: [
                lab.Boxes([""] * rank, width=2),
                lab.Boxes(["run"], 1, width=2),
                lab.Boxes([""] * (3 - rank), width=2),
            ]
            for rank in (1, 2, 3)
        },
        **{
            " " * (4 + rank) if rank else "Sending maps": [
                lab.Boxes(["Φ, Ψ"], 0, width=2),
                lab.Boxes(["S"], 3),
                lab.Boxes(["run"], 1, width=2),
            ]
            for rank in range(4)
        },
    },
)

# %% [markdown]
# ## Derivation
#
# We have met this before, within one GPU. A [segment](../2_linear_attention/05_segments.py#A-segment-is-an-affine-map)
# turns the state $S$ that enters it into $\Phi\, S + \Psi$. That is its map, and a run from $[\,0 \;\; I\,]$ ends at
# $[\,\Psi \;\; \Phi\,]$. A slice is one more segment. So every rank finds its own map, and sends it to all the others,
# which is an *all-gather*. Rank $r$ applies the $r$ maps before its own to the initial state, and runs its slice from
# the result.
#
# The backward pass needs $dS'$, the gradient of the state that leaves the slice. That depends on all the later slices.
# The entering state reaches the loss in two ways, through the leaving state and through the slice's outputs:
#
# $$
# dS = \Phi^\top dS' + \Psi_\text{back} .
# $$
#
# Here $\Psi_\text{back}$ is what $dS$ would be if $dS'$ were zero. This is an affine map too, from the last rank
# towards the first. So the same three steps serve, in reverse: find the map, gather, and run. Let us check both maps on
# one slice of the gated delta rule. `through_slice` gives the state that leaves it, and $dS$.

# %%
piece = delta_inputs((1, 6, 1, 4, 3), torch.float64)
S, dS_leaving, do = piece.pop("initial_state"), lab.randn(1, 1, 4, 3).double(), torch.randn_like(piece["v"])


def identity_map(k, v):
    """[0 I], for each row of the batch and each head."""
    (B, _, H, V), K = v.shape, k.shape[3]
    return torch.cat([v.new_zeros(K, V), torch.eye(K).to(v)], dim=1).expand(B, H, K, V + K)


def through_slice(dS_leaving):
    found = lab.evaluate(chunk_gated_delta_rule_ref, piece | {"initial_state": S}, [do, dS_leaving])
    return found["output 1"], found["gradient of initial_state"]


probe = {"v": torch.nn.functional.pad(piece["v"], (0, 4)), "initial_state": identity_map(piece["k"], piece["v"])}
Psi, Phi = chunk_gated_delta_rule_ref(**piece | probe)[1].split([3, 4], dim=3)
(S_leaving, dS), (_, Psi_back) = through_slice(dS_leaving), through_slice(0 * dS_leaving)
lab.assert_close(Phi @ S + Psi, S_leaving)
lab.assert_close(Phi.mT @ dS_leaving + Psi_back, dS)

# %% [markdown]
# ## Reference
#
# The reference is the whole sequence on one rank. We compare with it by joining the ranks' results along $T$.
#
# We must also say what a gradient means. The loss is the sum of the ranks' losses. A rank's own tokens get their full
# gradient, with what later ranks add to it. A tensor that every rank holds, such as a weight or the initial state, gets
# only that rank's share, and the shares add up to the gradient. [Data parallelism](05_training.py#Several-GPUs) already
# adds up the ranks' gradients of the weights, to average them, so it can do that for us.
#
# ## The cost
#
# A map has $K\, (V + K)$ numbers in `float32` for each head, however long the slice. Softmax attention must send every
# key and value instead. Here are both, for 32 heads of 128 and a slice of 32,768 tokens.


# %% tags=["checks"] module="scaling.context"
MAP_BYTES = 32 * 128 * (128 + 128) * 4

# %%
print(f"A map is {MAP_BYTES / 1e6:.1f} MB. The keys and values are {2 * 32768 * 32 * 128 * 2 / 1e6:.0f} MB.")

# %% [markdown]
# The larger cost is arithmetic. Finding a map is one more run of the chain, with more columns and no outputs. A
# training step of the delta rule has three chains: forward, forward again to get the states back, and in reverse. The
# first and the last each need a map, which makes five. Nothing else is repeated: not what comes before a chain, such as
# the UT transform, nor the kernels for the gradients, which take the most time.
#
# ## A first version
#
# For the forward pass, we need only call the public function twice: once for the map, and once for the outputs. `group`
# is the ranks' process group. `gather_ranks` is the all-gather, and stacks their tensors in order.


# %%
def first_context_parallel(q, k, v, g, beta, group):
    K, V = k.shape[3], v.shape[3]
    padded_v = torch.nn.functional.pad(v, (0, K))
    _, own = chunk_gated_delta_rule(q, k, padded_v, g, beta, initial_state=identity_map(k, v), output_final_state=True)
    S = torch.zeros_like(own[..., :V])
    for earlier in gather_ranks(own, group.group_name)[: group.rank()]:
        S = earlier[..., V:] @ S + earlier[..., :V]
    return chunk_gated_delta_rule(q, k, v, g, beta, initial_state=S)[0]


# %% [markdown]
# `lab.on_ranks` calls a function on several threads, each with a stand-in for `group`, and lists the results.
# `own_slice` takes a rank's tokens from the whole.


# %% tags=["checks"] module="scaling.context"
def own_slice(whole: Tensor, group: Any) -> Tensor:
    return whole.tensor_split(group.size(), dim=1)[group.rank()]


# %%
small = delta_inputs((1, 15, 1, 8, 4))
tokens = [small[name] for name in ("q", "k", "v", "g", "beta")]
slices = lab.on_ranks(3, lambda group: first_context_parallel(*(own_slice(each, group) for each in tokens), group))
lab.assert_close(torch.cat(slices, dim=1), chunk_gated_delta_rule_ref(*tokens)[0])

# %% [markdown]
# ## The version that ships
#
# That one does the UT transform twice, knows nothing of packed sequences, and sends no gradient from rank to rank. The
# version that ships is part of the driver, so every chunked rule has it, with no change to any kernel. Its code is in
# [two folded cells](../2_linear_attention/05_segments.py#Across-devices) of the driver's chapter, which you may want
# open beside this section. A caller passes `process_group`, and the `cu_seqlens` of the whole row of $R\, T$ tokens.
#
# ### Packed sequences
#
# A packed sequence may start or end anywhere, or pass right through a slice. But at most one crosses from a rank to the
# next. We arrange that *exactly* one does. A rank's own sequences always begin with the last of the rank before, even
# if that has no tokens left. An empty sequence just hands on its state, so this changes no result, and leaves the
# driver no cases to tell apart.

# %% tags=["figure"]
lab.draw_boxes(
    "Four sequences on three ranks. Each rank's first sequence is the last of the rank before",
    {
        "The whole, with bounds 0, 2, 8, 9, 12": [
            lab.Boxes("aa", 0),
            lab.Boxes("bbbbbb", 1),
            lab.Boxes("c", 2),
            lab.Boxes("ddd", 3),
        ],
        "Rank 0 has a and b: 0, 2, 4": [lab.Boxes("aa", 0), lab.Boxes("bb", 1), lab.Boxes([""] * 8)],
        "Rank 1 has b: 0, 4": [lab.Boxes([""] * 4), lab.Boxes("bbbb", 1), lab.Boxes([""] * 4)],
        "Rank 2 has b, c and d: 0, 0, 1, 4": [lab.Boxes([""] * 8), lab.Boxes("c", 2), lab.Boxes("ddd", 3)],
    },
)

# %% [markdown]
# Here b ends just where rank 1's slice does, so it is empty on rank 2.
#
# The host works out these bounds, so it must read `cu_seqlens`. Elsewhere we have avoided that. But without knowing how
# many sequences are its own, a rank would have to keep them all, with their bounds clamped to its slice. It would then
# spend programs and memory on those of all the others. So `cu_seqlens` may be on the CPU here, and then reading it
# costs nothing.
#
# Only the sequence that leaves the slice needs a map. So `slice_map` runs that one, after `only_leaving` has emptied
# the others. If the leaving sequence also began on this rank, then nothing that entered the slice can reach it. We run
# it from its initial state, so that $\Psi$ is the state that leaves, and send a $\Phi$ of zeros.
#
# ### Joining
#
# `join_slices` applies the earlier ranks' maps in turn, with the kernel that
# [joins segments](../2_linear_attention/05_segments.py#Joining). A $\Phi$ of zeros ought to erase all before it, but
# zero times NaN is NaN, and one sequence must never spoil another. So the join begins at the last such map.
#
# If the slice is itself cut into segments, their maps are there already, and `compose_segments` joins them into the
# slice's. Finding maps is what makes segments costly, and a rank must do that anyway. So it cuts more readily than a
# lone GPU does.
#
# ### Going back
#
# The backward pass runs the forward chain again, to get the states back. That should not cost another map and another
# all-gather. So the forward pass keeps the state that entered the slice, as `entering`. The chain runs again from that
# on `plan.alone`, which is the plan without its group. Only the reverse chain talks to the other ranks.
#
# ### The final states
#
# A final state is known only to the rank on which its sequence ends. If the final states are wanted, the others add
# zeros in an *all-reduce*, which gives every rank the sum. They can then be the initial states of the next call.
#
# ### The convolution and the token shift
#
# Their state is just their last $W$ inputs, where $W$ is the convolution's width, or 1 for the shift. So they need no
# map. Each rank sends its last $W$ tokens, a [halo](../5_layers_and_losses/14_causal_conv.py), and the runtime's
# `with_halo` makes the next rank's initial state from them. A very short slice gets its halo from several ranks. Going
# back, the state's gradient returns to the sender, and is added to those $W$ rows of its $dx$.
#
# ### Calls that do not match
#
# An all-gather or an all-reduce is a *collective*: every rank must take part. If one brings a map of another size, the
# collective hangs or crashes. If one raises, the others wait for it. And if a slice is one token short, nothing would
# notice at all. So before anything else, the ranks swap notes of a fixed size, which list their shapes, dtypes and
# options, and a checksum of the bounds. Every rank sees every note, so they all raise together. Here the last of three
# has four tokens, and the others five.


# %%
def with_one_short(group):
    own = [own_slice(each, group)[:, : 4 if group.rank() == 2 else 5] for each in tokens]
    return chunk_gated_delta_rule(*own, process_group=group)


with lab.rejected(ValueError):
    lab.on_ranks(3, with_one_short)

# %% [markdown]
# ## Checks
#
# One check serves every operator that takes a group. Beside the gated delta rule and the convolution, these are:
#
# - [linear attention](../2_linear_attention/03_states.py) and [Mamba-2](../2_linear_attention/12_mamba2.py), through
#   [their operators](../2_linear_attention/15_mamba2_operators.py);
# - [GLA](../2_linear_attention/08_gla.py), through [`chunk_gla`](../2_linear_attention/10_gla_operators.py);
# - [KDA](../3_delta_rules/10_kda.py), through [`chunk_kda`](../3_delta_rules/13_kda_operators.py);
# - [the DPLR rule](../4_dplr/05_dplr_rule.py), through [`chunk_rwkv7`](../4_dplr/07_chunk_rwkv7.py);
# - [the token shift](../5_layers_and_losses/10_token_shift.py).
#
# The check compares the outputs, the final states and every gradient with those of the whole. The final states'
# upstream gradient is shared among all the ranks but rank 0, since a rank must be free to leave them out of its loss.


# %% fold="Each operator, with its reference and its inputs" tags=["checks"] module="scaling.context"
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


# %% fold="Comparing the ranks with the whole" tags=["checks"] module="scaling.context"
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


# %% [markdown]
# In the packed case each slice has five tokens. One sequence passes through a rank and ends just at its edge, one is
# empty, and there is a tail. The convolution also gets slices that are shorter than its width.


# %% tags=["checks"] module="scaling.context"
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


# %% [markdown]
# We also claimed that what a rank sends does not grow with its slice. `lab.lone_rank` plays just one rank of a group,
# which hears its own messages from all the others. Its list `sent` has the bytes of each: a note, a map going forth,
# and a map going back.


# %% tags=["checks"] module="scaling.context"
@lab.check(lab.case(T=3), lab.case(T=40))
def a_rank_sends_two_maps(T: int) -> None:
    inputs = delta_inputs((1, T, 1, 8, 4), output_final_state=False)
    with lab.lone_rank(1, 3) as group:
        lab.evaluate(chunk_gated_delta_rule, inputs | {"process_group": group}, [inputs["v"]])
    assert group.sent[1:] == [8 * (4 + 8) * 4] * 2


# %%
lab.run(slices_match_the_whole, a_rank_sends_two_maps)

# %% [markdown]
# It is tempting to run each slice from zero, and hand its final state to the next rank alone. With two ranks that is
# right. With more it drops what passes through a slice, which a test with fast decays would never show.


# %%
def from_the_neighbour_only(group):
    own = [own_slice(each, group) for each in tokens]
    _, final = chunk_gated_delta_rule_ref(*own, output_final_state=True)
    finals = gather_ranks(final, group.group_name)
    return chunk_gated_delta_rule_ref(*own, initial_state=finals[group.rank() - 1] if group.rank() else None)[0]


with lab.rejected():
    slices = lab.on_ranks(3, from_the_neighbour_only)
    lab.assert_close(torch.cat(slices, dim=1), chunk_gated_delta_rule_ref(*tokens)[0])

# %% [markdown]
# ## Performance
#
# We have one GPU, so we measure what one rank does, and model the rest. `lab.lone_rank` plays a rank in the middle of a
# group. Its time has the maps, the notes, the join and the writing of all that it receives, but nothing travels between
# GPUs. We compare it with the same slice run alone, for a forward and backward pass of 32,768 tokens. The aim is at
# most 1.5 times as long, in a group of 8.
#
# In the table, "16/32" means 16 heads of keys and 32 of values, all of 128, and "32 × 128" means 32 heads of 128. A
# column marked × gives a rank's time as a multiple of the time alone. In a model, the host launches a rule while the
# GPU is still busy with the matmuls before it. "With the host ahead" times that case, by giving the GPU other work
# first.


# %% fold="The workloads" tags=["checks"] module="scaling.context"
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


# %% tags=["checks"] module="scaling.context"
@lab.experiment("A rank's own work against the same slice alone, 32,768 tokens")
def own_work_of_a_rank() -> dict[str, Any]:
    timed = {name: time_own_work(*make()) for name, make in slice_workloads().items()}
    # Naming the operators ties the record to their code, so that it shows when they have changed.
    named = chunk_simple_gla, mamba_chunk_scan_combined, chunk_gla, chunk_kda, chunk_rwkv7, causal_conv1d
    return {"operators": [each.__name__ for each in (chunk_gated_delta_rule, *named)], "ms": timed}


# %% tags=["figure"]
def own_work_table(found):
    columns = {
        "× as one of 8": ("f+b", "of 8"),
        "× with the host ahead": ("f+b, host ahead", "of 8"),
        "× forward only": ("forward", "of 8"),
        "× as one of 64": ("f+b", "of 64"),
    }
    rows = []
    for name, ms in found["ms"].items():
        ratios = [f"{ms[passes][size] / ms[passes]['alone']:.2f}" for passes, size in columns.values()]
        rows.append((name, f"{ms['f+b']['alone']:.2f}", *ratios))
    return Markdown(table(("Operator", "Alone, ms", *columns), rows))


lab.show_findings(own_work_of_a_rank, own_work_table)

# %% [markdown]
# With many heads, each rule's rank of 8 is within our aim, or on the line. The delta rule on one long sequence pays the
# most, for its two extra chains: 1.48 or 1.54, by the way of timing. Packed sequences pay less, since only the one that
# leaves the slice needs a map. RWKV-7 even gains: a rank needs its map anyway, so it cuts its slice into segments,
# which a call alone does not do with this many heads.
#
# On an idle GPU the two short calls miss the aim. The notes and the many small launches cost this host about 1 ms more
# in a step, which is longer than the whole convolution takes. With the host ahead, that is hidden. The forward alone
# often pays more than the step does, since the chain is most of it. And 64 ranks have more maps to join.
#
# ### A model of 8 and 64 GPUs
#
# **What follows is a model of the time, not a measurement. We have never run these kernels on more than one GPU.** In
# an all-gather each rank must receive $R - 1$ maps, and a step has two all-gathers. We add their time on the *wire*,
# the link between GPUs, to a rank's measured work, with no overlap. The *efficiency* is the time of the slice alone,
# over that sum.
#
# NVIDIA gives 900 GB/s for an H100's NVLink, which is 450 in each direction. That joins the 8 GPUs of one machine.
# Between machines, each GPU has a network card of 400 Gb/s, which is 50 GB/s. At worst a GPU receives every map through
# its own card. At best a map enters a machine once, through any of its eight cards, and is passed on by NVLink.


# %%
def efficiency_table(found):
    links = [(8, "NVLink", 450e9), (64, "eight cards shared", 8 * 50e9), (64, "one card each", 50e9)]
    rows = []
    for name, (R, link, rate) in itertools.product(["Gated DeltaNet, 16/32", "KDA, 32 × 128"], links):
        ms, wire = found["ms"][name]["f+b"], 2 * (R - 1) * MAP_BYTES / rate * 1e3
        own = ms[f"of {R}"]
        rows.append((name, link, str(R), f"{own:.2f}", f"{wire:.2f}", f"{ms['alone'] / (own + wire):.0%}"))
    header = "Operator", "Link", "GPUs", "Measured work, ms", "Modelled wire, ms", "Modelled efficiency"
    return Markdown(table(header, rows, words=[1]))


lab.show_findings(own_work_of_a_rank, efficiency_table)

# %% [markdown]
# Within one machine the wire hardly counts, and the loss is the rank's own work. Between machines it depends on how the
# maps are routed, and can become the larger part.
#
# The model leaves out the latency of each collective, links that fall short of their published speed, and ranks that
# wait for a slower one. All of those make it too hopeful. But it is for the rule alone. The projections and the MLP
# send nothing, so a whole layer would lose a smaller share.
#
# ## Your turn
#
# Under `torchrun`, make a [mesh](05_training.py#Several-GPUs) with one axis for the batch and one for the tokens. Here
# eight ranks form two groups of four, and `whole` is the `cu_seqlens` of a group's whole row. FSDP2 should shard over
# all the ranks, since they all hold shares of the same gradients. It averages them, so each rank takes the mean loss of
# its own tokens.
#
# ```python
# from torch.distributed.device_mesh import init_device_mesh
# from torch.distributed.fsdp import fully_shard
#
# mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("batch", "tokens"))
# fully_shard(model, mesh=init_device_mesh("cuda", (8,)))
# group = mesh.get_group("tokens")
#
# # In a layer's forward, where x is this rank's slice:
# x, _ = causal_conv1d(x, weight, activation="silu", cu_seqlens=whole, process_group=group)
# o, _ = chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=whole, process_group=group)
# ```
#
# ## Takeaways
#
# - A rank's slice is one more segment. Ranks send each other maps, whose size does not depend on the length.
# - A gradient flows back through an affine map too, so one method serves both passes.
# - Keep the state that entered, and the backward pass need not ask for it again.
# - Let ranks compare their calls in a message of fixed size, before any message whose size depends on them.
#
# ## Exercises
#
# **1.** In GLA, $\Phi$ is diagonal, so a rank could send just its $K$ numbers. Write the join for that, for one head.
# `Phi` is `[R, K]`, and `Psi` is `[R, K, V]`. `begins` is `[R]`, and is 1 where the leaving sequence began on that
# rank, as it always does on rank 0. Store the state that enters `rank`. No NaN of an earlier sequence may reach it.
# There is one program, whose tile is `[BK, BV]`.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Where a sequence begins, choose Psi with `tl.where`. Multiplying by zero would keep a NaN.")
def joins_diagonal_maps(kernel):
    R, K, V = 5, 6, 3
    factors, written = lab.randn(R, K).sigmoid(), lab.randn(R, K, V)
    written[0, 2] = torch.nan
    begins, state = torch.tensor([1, 1, 0, 0, 1], device=lab.DEVICE), lab.unwritten(K, V)
    kernel[(1,)](factors, written, begins, state, 4, K, V, BK=8, BV=4)
    expected = factors[3, :, None] * (factors[2, :, None] * written[1] + written[2]) + written[3]
    lab.assert_close(state, expected, name="the state")


# %% tags=["exercise"]
@jit
def my_join_kernel(Phi_ptr, Psi_ptr, begins_ptr, S_ptr, rank, K, V, BK: tl.constexpr, BV: tl.constexpr):
    i, j = tl.arange(0, BK)[:, None], tl.arange(0, BV)[None, :]
    # Start from zeros. For each rank before this one, apply its map, or take its Psi alone. Store the state.


joins_diagonal_maps.attempt(my_join_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The loop carries the state through the ranks before this one. With $K = V$, a diagonal $\Phi$ halves the message, and
# the run that finds it. The driver does without that, so that one join serves every rule.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def diagonal_join_kernel(Phi_ptr, Psi_ptr, begins_ptr, S_ptr, rank, K, V, BK: tl.constexpr, BV: tl.constexpr):
    i, j = tl.arange(0, BK)[:, None], tl.arange(0, BV)[None, :]
    state, inside = tl.zeros([BK, BV], tl.float32), (i < K) & (j < V)
    for r in range(rank):
        factor = tl.load(Phi_ptr + r * K + i, mask=i < K)
        written = tl.load(Psi_ptr + (r * K + i) * V + j, mask=inside)
        state = tl.where(tl.load(begins_ptr + r) == 1, written, factor * state + written)
    tl.store(S_ptr + i * V + j, state, mask=inside)


joins_diagonal_maps.verify(diagonal_join_kernel)

# %% [markdown]
# **2.** What a rank receives grows with $R$. Can it be kept from growing?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Yes, since the heads never meet. Give each rank $H / R$ of the heads, and send it every rank's maps for just those,
# which is an *all-to-all*. It joins them, and a second all-to-all returns the entering states. A rank then receives
# about one map and one state in all, for the latency of one more collective. That holds until the ranks outnumber the
# heads.
#
# </details>
#
# ## Sources
#
# - Weigao Sun, Disen Lan, Yiran Zhong, Xiaoye Qu and Yu Cheng share out linear attention with one all-gather of
#   states, in [LASP-2](https://arxiv.org/abs/2502.07563).
# - [fla](https://github.com/fla-org/flash-linear-attention) gathers both matrices for the delta rules, as
#   `fla/ops/cp/README.md` describes.
# - The speed of NVLink is from NVIDIA's page on
#   [the Hopper architecture](https://www.nvidia.com/en-sg/technologies/hopper-architecture/). The network is that of a
#   DGX H100, which has a ConnectX-7 card for each GPU.
# - The least time of an all-gather is derived in `doc/PERFORMANCE.md` of
#   [nccl-tests](https://github.com/NVIDIA/nccl-tests).
