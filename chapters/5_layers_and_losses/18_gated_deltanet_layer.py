# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Gated DeltaNet's whole layer
#
# **Needs:** [Gated DeltaNet, as models call it](../3_delta_rules/08_gated_deltanet.py);
# [Back through the short convolution](15_causal_conv_backward.py); [The gated RMS norm](17_gated_norm.py).
#
# We now have all that lies between the projections of a Gated DeltaNet layer: the short convolution, the rule and the
# gated norm. This chapter puts them together, as Qwen3.5 does, and times them on the shapes that such models are
# trained on. Its only new kernels are yours, in the last exercise.

# %%
import functools
import importlib.util
from typing import Any, NamedTuple

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.delta.wy import delta_by_matrices
from fla_book.lab.reports import table
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load
from fla_book.ops.layers.causal_conv import causal_conv1d, causal_conv1d_ref
from fla_book.ops.layers.gated_norm import rms_norm_gated, rms_norm_gated_ref
from fla_book.ops.recurrences.delta.chunk import chunk_gated_delta_rule
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.runtime import cdiv, jit, next_power_of_2, operator

# %% [markdown]
# ## The layer
#
# A projection gives each token four things: one long vector that will become $q$, $k$ and $v$, the logits of $g$ and of
# $\beta$, and the norm's gate.

# %% tags=["figure"]
lab.draw_flow(
    "The convolution's result is split into q, k and v. The rule reads those in place, and the norm gates its output",
    [
        [lab.Step("the input projection", 0, 12)],
        [lab.Step("causal_conv1d, with SiLU", 0, 6, 2, {3: "qkv"})],
        [lab.Step("chunk_gated_delta_rule", 0, 9.5, 3, {1: "q", 3: "k", 5: "v", 7: "g", 8.5: "β"})],
        [lab.Step("rms_norm_gated", 0, 12, 4, {3: "o", 10.5: "gate"})],
        [lab.Step("the output projection", 0, 12, inputs={3: ""})],
    ],
)

# %% [markdown]
# The three functions have the arguments of fla's, so we can write the layer once, and give it either library's, or our
# references.


# %% tags=["checks"] module="layers.gated_deltanet"
class Library(NamedTuple):
    convolve: Any
    rule: Any
    norm: Any


def deltanet_layer(library: Library, qkv: Tensor, gate: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Tensor:
    """`others` are the layer's four parameters, and `cu_seqlens`."""
    bounds, (_, _, H, size) = others["cu_seqlens"], gate.shape
    mixed, _ = library.convolve(qkv, others["conv_weight"], activation="silu", cu_seqlens=bounds)
    heads = mixed.unflatten(2, (-1, size))
    key_heads = (heads.shape[2] - H) // 2
    q, k, v = heads.split([key_heads, key_heads, H], dim=2)
    in_kernel = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    decay = {"A_log": others["A_log"], "dt_bias": others["dt_bias"]}
    o, _ = library.rule(q, k, v, g, beta, cu_seqlens=bounds, **decay, **in_kernel)
    return library.norm(o, gate, others["norm_weight"], None)


def our_layer(**inputs: Any) -> Tensor:
    return deltanet_layer(Library(causal_conv1d, chunk_gated_delta_rule, rms_norm_gated), **inputs)


def references() -> Library:
    return Library(causal_conv1d_ref, chunk_gated_delta_rule_ref, rms_norm_gated_ref)


# %% [markdown]
# ## Checks
#
# The decays are those of an untrained model. Recall that `g` is `-exp(A_log) * softplus(logit + dt_bias)`. For each
# head, the first factor starts at 1 to 16, and the second at about 0.001 to 0.1. So some heads forget within a few
# tokens, and others remember hundreds.


# %% tags=["checks"] module="layers.gated_deltanet"
def initial_decay(H: int) -> dict[str, Tensor]:
    rate, step = 1 + 15 * torch.rand(H, device=lab.DEVICE), 0.001 * 100 ** torch.rand(H, device=lab.DEVICE)
    return {"A_log": rate.log(), "dt_bias": step.expm1().log()}


def layer_inputs(lengths: list[int], H: int = 32, size: int = 128, dtype: torch.dtype = BF16) -> dict[str, Any]:
    """With half as many heads of keys as of values."""
    T, width = sum(lengths), 2 * H * size
    tokens = {"qkv": lab.randn(1, T, width, dtype=dtype), "gate": lab.randn(1, T, H, size, dtype=dtype)}
    logits = {name: lab.randn(1, T, H, dtype=dtype) for name in ("g", "beta")}
    weights = {"conv_weight": lab.randn(width, 4, dtype=dtype) / 2, "norm_weight": 1 + lab.randn(size, dtype=dtype) / 8}
    return tokens | logits | weights | initial_decay(H) | {"cu_seqlens": lab.bounds_of(lengths)}


@lab.check(lab.case(lengths=[33, 0, 2], H=2, size=16, dtype=FP32), lab.full_size(lengths=[300, 2, 100]))
def layer_matches_references(**options: Any) -> None:
    inputs = layer_inputs(**options)
    upstream = [torch.randn_like(inputs["gate"])]
    ours = lab.evaluate(our_layer, inputs, upstream)
    tolerance = 0.02 if inputs["qkv"].itemsize == 2 else 1e-4  # each operator rounds what it hands to the next
    for name, exact in lab.evaluate_exactly(functools.partial(deltanet_layer, references()), inputs, upstream).items():
        lab.assert_close(ours[name].flatten(), exact.flatten(), dtype=ours[name].dtype, tolerance=tolerance, name=name)


# %%
lab.run(layer_matches_references)

# %% [markdown]
# The convolution and the rule look back in time, and both need the bounds. If only the rule gets them, each document's
# first three tokens read the end of the one before, and nothing raises.


# %%
def convolve_across_bounds(x, weight, activation, cu_seqlens):
    return causal_conv1d_ref(x, weight, activation=activation)


inputs = layer_inputs([10, 10], H=2, size=16, dtype=FP32)
with lab.rejected():
    leaky = deltanet_layer(references()._replace(convolve=convolve_across_bounds), **inputs)
    lab.assert_close(leaky, deltanet_layer(references(), **inputs))

# %% [markdown]
# ## Performance
#
# The floor reads `qkv` and the gate and writes the output. Going back, it reads those inputs and the output's gradient,
# and writes two gradients. With 16 heads of keys and 32 of values, all of 128, `qkv` is twice the size of $v$. So that
# is four tensors the size of $v$ forward, and seven back.


# %% tags=["checks"] module="layers.gated_deltanet"
def rule_by_matrices(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Any:
    """A reference for one long sequence, where single steps would take too much memory."""
    q, k = (l2norm_ref(each).repeat_interleave(v.shape[2] // k.shape[2], dim=2) for each in (q, k))
    decay = -others["A_log"].exp() * torch.nn.functional.softplus(g + others["dt_bias"])
    return delta_by_matrices(q, k, v, beta.sigmoid(), decay), None


def fla_layer(**inputs: Any) -> Tensor:
    convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    rule = importlib.import_module("fla.ops").chunk_gated_delta_rule
    norm = importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated
    return deltanet_layer(Library(convolve, rule, norm), **inputs)


def layer_workload(lengths: list[int]) -> lab.Workload:
    inputs, peers = layer_inputs(lengths), {"fla": fla_layer} if importlib.util.find_spec("fla") else {}
    reference = functools.partial(deltanet_layer, references()._replace(rule=rule_by_matrices))
    return lab.Workload(our_layer, reference, inputs, 11 * inputs["gate"].nbytes, backward=True, peers=peers)


PACKED = [100, 9000, 700, 3000, 5000, 1200, 2500, 400, 6000, 1800, 2068, 1000]


@lab.benchmark(
    "Gated DeltaNet between its projections, forward and backward, 1 × T, 16 and 32 heads of 128",
    sizes=[2048, 8192, 16384, 32768],
    variants={"ten times the length": {"T": 163840}},
)
def deltanet_layer_speed(T: int = 16384) -> lab.Workload:
    return layer_workload([T])


# %%
lab.show(deltanet_layer_speed)

# %% [markdown]
# From 16,384 tokens on, we take under half of fla's time. At that length we need about four fifths of its memory, and
# err a little less. Our time is over six times the floor, since the three operators hand their results to each other
# through HBM, and the rule has passes of its own. On shorter sequences, both libraries wait for the host.
#
# ### The shapes that models run
#
# The next experiment times the rule alone, with its l2 norm of $q$ and $k$, on a batch of one with `cu_seqlens`. "f+b"
# is forward and backward. "16/32" means 16 heads of keys and 32 of values, all of 128, as in Qwen3.5. "2/8" is what one
# of several GPUs gets when a layer's heads are shared out. OLMo's hybrid has 30 heads, with keys of 96 and values of
# 192. "Packed" is twelve sequences of 100 to 9,000 tokens. The table's last row is the whole layer.
#
# A kernel could save work by dropping tokens that have faded, but a trained head may hardly fade at all. So we also
# time the rule with no decay. Ours drops nothing.

# %% fold="The shapes, and how they are timed" tags=["checks"] module="layers.gated_deltanet"
RULE_SHAPES: dict[str, dict[str, Any]] = {
    "8,192, 16/32": {"lengths": [8192]},
    "32,768, 16/32": {"lengths": [32768]},
    "32,768, 2/8": {"lengths": [32768], "heads": (2, 8)},
    "32,768 packed, 16/32": {"lengths": PACKED},
    "32,768, 16/32, no decay": {"lengths": [32768], "fades": False},
    "32,768, 2/8, no decay": {"lengths": [32768], "heads": (2, 8), "fades": False},
    "8,192, 30/30 of 96 × 192": {"lengths": [8192], "heads": (30, 30), "sizes": (96, 192)},
}


def rule_workload(
    backward: bool,
    lengths: list[int],
    heads: tuple[int, int] = (16, 32),
    sizes: tuple[int, int] = (128, 128),
    fades: bool = True,
) -> lab.Workload:
    T, (key_heads, H), (K, V) = sum(lengths), heads, sizes
    q, k = (lab.randn(1, T, key_heads, K, dtype=BF16) for _ in range(2))
    v, beta, decay = lab.randn(1, T, H, V, dtype=BF16), lab.randn(1, T, H, dtype=BF16).sigmoid(), initial_decay(H)
    g = -decay["A_log"].exp() * torch.nn.functional.softplus(lab.randn(1, T, H) + decay["dt_bias"])
    inputs = {"q": q, "k": k, "v": v, "g": g if fades else 0 * g, "beta": beta}
    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": lab.bounds_of(lengths)}
    least_bytes = 6 * q.nbytes + 5 * v.nbytes if backward else 2 * q.nbytes + 2 * v.nbytes
    peers = lab.installed_peer("fla.ops", "chunk_gated_delta_rule")
    return lab.Workload(
        chunk_gated_delta_rule,
        chunk_gated_delta_rule_ref,
        inputs | options,
        least_bytes,
        backward=backward,
        peers=peers,
    )


def time_production_shapes() -> dict[str, Any]:
    rows = {}
    for passes, backward in (("forward", False), ("f+b", True)):
        for name, shape in RULE_SHAPES.items():
            rows[f"{passes}, {name}"] = lab.contest(rule_workload(backward, **shape))
    return rows | {"the layer, f+b, 32,768 packed": lab.contest(layer_workload(PACKED))}


# %% [markdown]
# Speeds differ between versions of Triton, so we record it on the newest that we support, and again on the oldest.


# %% tags=["checks"] module="layers.gated_deltanet"
@lab.experiment("Gated DeltaNet on the shapes that models run, for the newest Triton")
def production_shapes_newest() -> dict[str, Any]:
    return time_production_shapes()


@lab.experiment("Gated DeltaNet on the shapes that models run, for the oldest Triton")
def production_shapes_oldest() -> dict[str, Any]:
    return time_production_shapes()


# %% tags=["figure"]
def line(name, new, old):
    times = [f"{ms:.3f}" for ms in (new["floor ms"], new["ms"]["fla_book"], new["ms"]["fla"])]
    ratios = [f"{each['ms']['fla'] / each['ms']['fla_book']:.2f}" for each in (new, old)]
    return name, *times, *ratios, f"{new['peak bytes']['fla_book'] / new['peak bytes']['fla']:.2f}"


newest, oldest = lab.findings(production_shapes_newest), lab.findings(production_shapes_oldest)
header = "Workload", "Floor, ms", "Ours, ms", "fla, ms", "Speed-up", "On the oldest", "Our share of its memory"
Markdown(table(header, [line(name, newest[name], oldest[name]) for name in newest]))

# %% [markdown]
# With heads of 128, the rule is about twice as fast as fla's or more, with or without a decay. The exception is
# training with few heads, where it is 1.7 times as fast. Packed, the same tokens take about a fifth less time forward,
# because twelve sequences fill the GPU.
#
# On one long sequence with 32 heads, the chain sets the time. Its 512 links take 0.7 ms of the forward's 1.0, on half
# of the SMs. That is latency, which faster memory does not shorten, while fla's kernels do gain from it. So on an
# H200, expect a smaller lead than on this H100. Nor is Triton the obstacle. The same chain in Gluon, Triton's
# lower-level language, with a warp that only loads and with asynchronous matmuls, was 2% slower.
#
# In two cases our time is the host's. The forward and backward of 8,192 tokens are about a millisecond of work for the
# GPU, and the host needs as long to launch them. And with few heads the sequence is cut into segments, which more than
# doubles the number of launches. In a deep model the host can run ahead during the other layers, and a CUDA graph
# removes its time altogether.
#
# The packed rule is two thirds of the whole layer's time. The convolution is a sixth, and the gated norm an eighth. The
# rest is one copy, which the first exercise asks you to find.
#
# ## Takeaways
#
# - Time the shapes that people run. One long sequence asks other things of a kernel than a batch does.
# - Between fast kernels, the copies and small launches that join them are what is left to remove.
# - Every operator that looks back in time needs the bounds.
#
# ## Exercises
#
# **1.** The rule reads its slices in place, but the backward pass still makes one large copy. Where, and how long must
# it take for 32,768 tokens?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The gradient of `split` joins $dq$, $dk$ and $dv$ into one tensor for the convolution. That reads 512 MiB and writes
# as much, which takes 0.36 ms at 3 TB/s. One operator for the whole layer could write them side by side in the first
# place.
#
# </details>
#
# **2.** What must a server keep for each sequence, to decode with this layer?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The rule's state, which is 32 × 128 × 128 numbers in `float32`, or 2 MiB. And the convolution's last four inputs,
# which are 64 KiB, though the next token reads only three. The norm keeps nothing.
#
# </details>
#
# **3.** Write a whole operator: the layer's decay from its logits, with all three gradients.
#
# $$
# g = -e^A \operatorname{softplus}(z + b), \qquad \operatorname{softplus}(u) = \log(1 + e^u) .
# $$
#
# The logits `z` are a contiguous `[T, H]` tensor. The parameters $A$ and $b$ are `A_log` and `dt_bias`, of shape `[H]`.
# All are `float32`, and a logit may be as large as 100. The host's code is given. In both directions a program takes
# all the heads of `BT` tokens, and going back it stores one row of partial sums for each parameter.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="Write softplus so that its exponent is never positive. Its slope is the sigmoid.")
def decay_from_logits(function):
    def reference(z, A_log, dt_bias):
        return -A_log.exp() * torch.nn.functional.softplus(z + dt_bias)

    for spread in (1, 50):
        inputs = {"z": (spread * lab.randn(37, 6)).clamp(-100, 100), "A_log": lab.randn(6), "dt_bias": lab.randn(6)}
        lab.assert_matches_reference(function, reference, tolerance=1e-4, **inputs)


# %% tags=["exercise"]
@jit
def my_decay_kernel(z_ptr, A_log_ptr, bias_ptr, g_ptr, T, H, BT: tl.constexpr, BH: tl.constexpr):
    t, h = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BH)[None, :]
    at, inside = t * H + h, (t < T) & (h < H)
    # Load z and the two parameters, and store g.


@jit
def my_decay_backward_kernel(
    z_ptr, A_log_ptr, bias_ptr, dg_ptr, dz_ptr, dA_log_ptr, dbias_ptr, T, H, BT: tl.constexpr, BH: tl.constexpr
):
    tile, h = tl.program_id(0).to(tl.int64), tl.arange(0, BH)[None, :]
    t = tile * BT + tl.arange(0, BT)[:, None]
    at, inside = t * H + h, (t < T) & (h < H)
    # Make g again, and store dz.
    # Sum each parameter's gradient over the tile's tokens, and store it in row `tile`.


@operator
def my_head_decay(z: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    g, (T, H) = torch.empty_like(z), z.shape
    my_decay_kernel[(cdiv(T, 16),)](z, A_log, dt_bias, g, T, H, 16, next_power_of_2(H))
    return g


@my_head_decay.backward(saving=["z", "A_log", "dt_bias"])
def my_head_decay_gradients(call, dg):
    (T, H), P = dg.shape, cdiv(len(dg), 16)
    dz, dA_log, dbias = torch.empty_like(call.z), dg.new_empty(P, H), dg.new_empty(P, H)
    pointers = call.z, call.A_log, call.dt_bias, dg.contiguous(), dz, dA_log, dbias
    my_decay_backward_kernel[(P,)](*pointers, T, H, 16, next_power_of_2(H))
    return {"z": dz, "A_log": dA_log.sum(0), "dt_bias": dbias.sum(0)}


decay_from_logits.attempt(my_head_decay)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# With $u = z + b$, the form $\max(u, 0) + \log(1 + e^{-|u|})$ cannot overflow. Its slope is $\sigma(u)$, so
# $dz = -e^A \sigma(u)\, dg$, and $db = \sum_t dz_t$. The slope of $g$ in $A$ is $g$ itself, so
# $dA = \sum_t g_t\, dg_t$. Tokens beyond $T$ have a $g$ too, and stay out of the sums only because their $dg$ loads as
# zero.
#
# Far below zero, $1 + e^u$ rounds away the digits of a tiny decay.
# [The softplus that ships](../2_linear_attention/13_mamba2_chain.py#The-step-sizes) takes more care.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def softplus(u):
    return tl.where(u < 0, 0, u) + tl.log(1 + tl.exp(-tl.abs(u)))


@jit
def decay_kernel(z_ptr, A_log_ptr, bias_ptr, g_ptr, T, H, BT: tl.constexpr, BH: tl.constexpr):
    t, h = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BH)[None, :]
    at, inside = t * H + h, (t < T) & (h < H)
    u = load(z_ptr, at, inside, tl.float32) + load(bias_ptr, h, h < H, tl.float32)
    tl.store(g_ptr + at, -tl.exp(load(A_log_ptr, h, h < H, tl.float32)) * softplus(u), mask=inside)


@jit
def decay_backward_kernel(
    z_ptr, A_log_ptr, bias_ptr, dg_ptr, dz_ptr, dA_log_ptr, dbias_ptr, T, H, BT: tl.constexpr, BH: tl.constexpr
):
    tile, h = tl.program_id(0).to(tl.int64), tl.arange(0, BH)[None, :]
    t = tile * BT + tl.arange(0, BT)[:, None]
    at, inside = t * H + h, (t < T) & (h < H)
    u = load(z_ptr, at, inside, tl.float32) + load(bias_ptr, h, h < H, tl.float32)
    scaled_dg = -tl.exp(load(A_log_ptr, h, h < H, tl.float32)) * load(dg_ptr, at, inside, tl.float32)
    dz = tl.sigmoid(u) * scaled_dg
    tl.store(dz_ptr + at, dz, mask=inside)
    tl.store(dA_log_ptr + tile * H + h, tl.sum(softplus(u) * scaled_dg, axis=0, keep_dims=True), mask=h < H)
    tl.store(dbias_ptr + tile * H + h, tl.sum(dz, axis=0, keep_dims=True), mask=h < H)


@operator
def head_decay(z: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    g, (T, H) = torch.empty_like(z), z.shape
    decay_kernel[(cdiv(T, 16),)](z, A_log, dt_bias, g, T, H, 16, next_power_of_2(H))
    return g


@head_decay.backward(saving=["z", "A_log", "dt_bias"])
def head_decay_gradients(call, dg):
    (T, H), P = dg.shape, cdiv(len(dg), 16)
    dz, dA_log, dbias = torch.empty_like(call.z), dg.new_empty(P, H), dg.new_empty(P, H)
    pointers = call.z, call.A_log, call.dt_bias, dg.contiguous(), dz, dA_log, dbias
    decay_backward_kernel[(P,)](*pointers, T, H, 16, next_power_of_2(H))
    return {"z": dz, "A_log": dA_log.sum(0), "dt_bias": dbias.sum(0)}


decay_from_logits.verify(head_decay)

# %% [markdown]
# ## Sources
#
# - The layer is from [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan Kautz and Ali
#   Hatamizadeh. The peer is their library, [fla](https://github.com/fla-org/flash-linear-attention), whose
#   `GatedDeltaNet` starts from much the same decays.
# - The decay's form, with `A_log` and a bias under a softplus, is that of the
#   [code](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/modules/mamba_simple.py) of Gu and Dao, *Mamba:
#   Linear-Time Sequence Modeling with Selective State Spaces*.
