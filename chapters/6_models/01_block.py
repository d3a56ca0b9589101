# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # RWKV-7's block, piece by piece
#
# **Needs:** [Chunked RWKV-7](../4_dplr/07_chunk_rwkv7.py);
# [The RWKV-7 block, and its six mixes](../5_layers_and_losses/08_mixing.py);
# [RWKV-7's gates](../5_layers_and_losses/12_rwkv7_gates.py);
# [The gated group norm](../5_layers_and_losses/13_gated_group_norm.py).
#
# Every kernel that training needs is now written. In this chapter we give them weights, and join them into the block
# that the last part drew. There is no new mathematics, but there is a new kind of risk. Each operator has been checked
# alone, and yet a model can still be wrong in its wiring: two arguments swapped, or a state not handed on. So we build
# the block in a way that lets us run it both with our kernels and without.

# %%
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.layers.add_norm import dropout_add_layer_norm, dropout_add_layer_norm_ref
from fla_book.ops.layers.token_shift import token_shift, token_shift_ref
from fla_book.ops.losses.cross_entropy import cross_entropy, cross_entropy_ref
from fla_book.ops.losses.linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_ref
from fla_book.ops.recurrences.dplr.chunk import chunk_rwkv7
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_recurrent_rwkv7
from fla_book.ops.recurrences.dplr.reference import fused_recurrent_rwkv7_ref
from fla_book.ops.recurrences.dplr.weights import dplr_chunk, weights_by_one_split
from fla_book.ops.rwkv7.channel_mixing import channel_mixing_rwkv7
from fla_book.ops.rwkv7.gates import prepare_rwkv7, prepare_rwkv7_ref
from fla_book.ops.rwkv7.group_norm import finish_rwkv7, finish_rwkv7_ref
from fla_book.ops.rwkv7.mixing import fused_addcmul_rwkv7, torch_addcmul_rwkv7
from fla_book.ops.rwkv7.output_gate import gate_output_correction, gate_output_correction_ref
from fla_book.ops.rwkv7.value_residual import blend_values, blend_values_ref
from fla_book.runtime import accumulator_dtype, matmul_dtype
from fla_book.runtime.modules import is_plain_module
from fla_book.runtime.weights import fill_from_whole, without_wrappers

# %% [markdown]
# ## Two sets of parts
#
# We have two kernels for the recurrence. The [chunked one](../4_dplr/07_chunk_rwkv7.py) is for training, and for
# prefill, the reading of a prompt. The [recurrent one](../4_dplr/02_dplr_recurrent_backward.py) is for decoding, when
# each sequence brings a single token, which would leave a chunk almost empty. The choice follows from the shapes alone,
# so the host need not look at the data. The `lower_bound` promises the chunked kernel that no decay is stronger than
# RWKV-7's $-e^{-1/2}$.


# %% tags=["ops"] module="rwkv7.block"
def recur(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, S: Tensor | None, cu_seqlens: Tensor | None
) -> Any:
    if v.shape[0] * v.shape[1] <= count_sequences(v, cu_seqlens):
        return fused_recurrent_rwkv7(r, w, k, v, a, b, 1.0, S, True, cu_seqlens)
    return chunk_rwkv7(r, w, k, v, a, b, 1.0, S, True, cu_seqlens, lower_bound=-0.61)


# %% [markdown]
# The recurrence's reference takes one token at a time, and autograd would hold a state for each. That is too slow to
# train with. But we have already written [a chunk in plain PyTorch](../4_dplr/03_dplr_weights.py), and RWKV-7's bounded
# decay allows its one split. A loop around it makes a recurrence that a CPU can afford.


# %% tags=["ops"] module="rwkv7.block"
PLAIN_CHUNK = 32


def plain_chunk(S: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the next state. The tokens are `[B, H, C, K]`."""
    o_hat, S = dplr_chunk(S, torch.cat([a, r], 2), torch.cat([b, k], 2), v, w, weights_by_one_split)
    return o_hat[:, :, v.shape[2] :], S


def plain_chunks(tokens: list[Tensor], S: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for chunk in zip(*(each.transpose(1, 2).split(PLAIN_CHUNK, dim=2) for each in tokens), strict=True):
        o, S = plain_chunk(S, *chunk)
        outputs.append(o)
    return torch.cat(outputs, dim=2).transpose(1, 2), S


# %% [markdown]
# The references cut packed (varlen) sequences apart by reading `cu_seqlens` on the host, which `torch.compile` and
# `vmap` cannot follow. So the plain model does what the kernels do, and gives each chunk a
# [slot](../1_triton/03_finding_chunks.py), whose number follows from the shapes alone. It fills each slot up with
# zeros, since a token of zeros leaves the state as it is. The loop then runs over the slots, and changes to a
# sequence's initial state at its first one. `recur_plainly` chooses between the plain forms. (It finds each slot's
# sequence by searching all of `bounds`, since on a GPU torch 2.11 cannot compile a search of a slice.)


# %% fold="The plain recurrence, for any input" tags=["ops"] module="rwkv7.block"
def rows_or_zeros(x: Tensor, index: Tensor, exists: Tensor) -> Tensor:
    """`x[index]`, with zeros wherever `exists` is False."""
    padded = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return padded.index_select(0, torch.where(exists, index, len(x)).flatten()).unflatten(0, index.shape)


def sequence_of(index: Tensor, bounds: Tensor) -> Tensor:
    """The n with `bounds[n] <= index < bounds[n + 1]`, or N for an index after the last sequence."""
    return (torch.searchsorted(bounds, index, right=True) - 1).clamp(min=0)


def plain_chunks_in_slots(tokens: list[Tensor], initial: Tensor, bounds: Tensor, C: int) -> tuple[Tensor, Tensor]:
    N, T, device = len(initial), tokens[0].shape[1], bounds.device
    first_slots = bounds // C + torch.arange(N + 1, device=device)
    slot = torch.arange(T // C + N, device=device)
    n = sequence_of(slot, first_slots).clamp(max=N - 1)
    c = slot - first_slots[n]
    t = (bounds[n] + c * C)[:, None] + torch.arange(C, device=device)
    chunks = [rows_or_zeros(each[0], t, t < bounds[n + 1, None]).transpose(1, 2).split(1) for each in tokens]

    S, outputs, states = initial[:1], [], []
    for is_first, own_initial, *chunk in zip((c == 0).unbind(), initial[n].split(1), *chunks, strict=True):
        o, S = plain_chunk(torch.where(is_first, own_initial, S), *chunk)
        outputs.append(o[0].transpose(0, 1))
        states.append(S)

    t = torch.arange(T, device=device)
    n = sequence_of(t, bounds)
    o = rows_or_zeros(torch.cat(outputs), first_slots[n] * C + t - bounds[n], n < N)
    return o[None], torch.cat(states)[first_slots[1:] - 1]


def recur_plainly(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, S: Tensor | None, cu_seqlens: Tensor | None
) -> Any:
    N, (B, T, H, K), wide = count_sequences(v, cu_seqlens), v.shape, accumulator_dtype(v.dtype)
    with torch.autocast(v.device.type, enabled=False):
        if cu_seqlens is None and B * T <= N:
            return fused_recurrent_rwkv7_ref(r, w, k, v, a, b, 1.0, S, True)
        S = v.new_zeros(N, H, K, K, dtype=wide) if S is None else S.to(wide)
        tokens = [each.to(wide) for each in (r, w, k, v, a, b)]
        if cu_seqlens is None:
            o, S = plain_chunks(tokens, S)
        elif N == 0:
            o = 0 * v
        else:
            o, S = plain_chunks_in_slots(tokens, S, cu_seqlens.long(), PLAIN_CHUNK if T > N else 1)
        return o.to(v.dtype), S


# %% [markdown]
# The [token shift](../5_layers_and_losses/10_token_shift.py), which subtracts each token from the one before, can be
# done by indexing too. We put the caches after the tokens, and point each sequence's first token at its cache. Channel
# mixing is then a shift and two maps, which we take as functions, so that they can be modules.


# %% fold="The plain shift and channel mixing" tags=["ops"] module="rwkv7.block"
def shift_plainly(x: Tensor, cu_seqlens: Tensor | None, cache: Tensor | None, output_cache: bool) -> Any:
    if cu_seqlens is None:
        return token_shift_ref(x, None, cache, output_cache)
    N, (_, T, D), bounds = count_sequences(x, cu_seqlens), x.shape, cu_seqlens.long()
    with torch.autocast("cpu", enabled=False):  # under it, cat refuses the other 16-bit dtype
        rows = torch.cat([x[0], x.new_zeros(N, D) if cache is None else cache])
    t, caches = torch.arange(T, device=x.device), torch.arange(T, T + N, device=x.device)
    n = sequence_of(t, bounds)
    previous = rows_or_zeros(rows, torch.where(t == bounds[n], T + n, t - 1), n < N)
    delta = torch.where(n[:, None] < N, previous - x, 0).to(x.dtype)
    last = rows[torch.where(bounds[1:] > bounds[:-1], bounds[1:] - 1, caches)].to(x.dtype)
    return (delta, last) if output_cache else delta


def channel_mix_with(key: Callable[..., Any], value: Callable[..., Any], x: Tensor, delta: Tensor, x_k: Tensor) -> Any:
    h = key(torch.addcmul(x, delta, x_k).to(x.dtype)).relu()
    return value(h * h)


def channel_mix_plainly(
    x: Tensor, cache: Tensor | None, x_k: Tensor, Wk: Tensor, Wv: Tensor, cu_seqlens: Tensor | None
) -> Any:
    delta, cache = shift_plainly(x, cu_seqlens, cache, output_cache=True)
    return channel_mix_with(lambda m: m @ Wk, lambda z: z @ Wv, x, delta, x_k), cache


# %% [markdown]
# Now each job has two functions with the same arguments. We gather them into two sets of `Parts`, and a block is told
# which set to use. So the model is written just once, and the two versions share their weights. The part `prepare` is
# RWKV-7's gates, `blend` its value residual, and `finish` the gated group norm. Of four others you need only know what
# they compute.
# [`add_norm`](../5_layers_and_losses/04_dropout_add_norm.py) adds to the residual and normalises it.
# [`gate`](../5_layers_and_losses/09_keys_and_gates.py) is `finish` without its norm.
# [`loss_of_logits`](../5_layers_and_losses/06_cross_entropy.py) is the cross entropy, and
# [`loss`](../5_layers_and_losses/07_linear_cross_entropy.py) fuses it with the map that makes the logits.
#
# A fused part reads the weights of a module, such as an `nn.LayerNorm`, and never calls it. But people change what a
# module does. They add a *hook*, a function that runs with each call, or they wrap it in an *adapter* for fine-tuning,
# such as LoRA. Reading its weights would skip those without a word. So a module is fused only if it is *plain*: if the
# runtime's `is_plain_module` finds PyTorch's own `forward`, and no hook. Any other is called, and the parts `gate` and
# `loss_of_logits` do what is then left of their fused ones. `may_fuse` decides, and `calls_every_module` overrules it.


# %% tags=["ops"] module="rwkv7.block"
@dataclasses.dataclass(frozen=True)
class Parts:
    add_norm: Callable[..., Any]
    shift: Callable[..., Any]
    mix: Callable[..., Any]
    prepare: Callable[..., Any]
    blend: Callable[..., Any]
    recur: Callable[..., Any]
    finish: Callable[..., Any]
    gate: Callable[..., Any]
    channel_mix: Callable[..., Any]
    loss: Callable[..., Any]
    loss_of_logits: Callable[..., Any]
    calls_every_module: bool = False

    def may_fuse(self, module: nn.Module, kind: type[nn.Module]) -> bool:
        return not self.calls_every_module and is_plain_module(module, kind)


KERNELS = Parts(
    add_norm=dropout_add_layer_norm,
    shift=token_shift,
    mix=fused_addcmul_rwkv7,
    prepare=prepare_rwkv7,
    blend=blend_values,
    recur=recur,
    finish=finish_rwkv7,
    gate=gate_output_correction,
    channel_mix=channel_mixing_rwkv7,
    loss=linear_cross_entropy,
    loss_of_logits=cross_entropy,
)
PLAIN = Parts(
    add_norm=dropout_add_layer_norm_ref,
    shift=shift_plainly,
    mix=torch_addcmul_rwkv7,
    prepare=prepare_rwkv7_ref,
    blend=blend_values_ref,
    recur=recur_plainly,
    finish=finish_rwkv7_ref,
    gate=gate_output_correction_ref,
    channel_mix=channel_mix_plainly,
    loss=linear_cross_entropy_ref,
    loss_of_logits=cross_entropy_ref,
)

# %% [markdown]
# ## Time mixing
#
# The maps for $r$, $k$ and $v$ are square, and so is the one at the end. The other four are *low-rank*: a product of
# two thin matrices, through a narrow middle. In the formulas below, $W$, $A$, $G$ and $V$ with a subscript are those
# matrices, and $W_1$ is `w1` in the code. Each $x^{(\cdot)}$ is one of
# [the six mixes](../5_layers_and_losses/08_mixing.py) of this token and the one before, and $x^{(w)}$ is `xw`.
#
# $$
# \begin{aligned}
# z^w &= \tanh(x^{(w)} W_1)\, W_2, & z^\alpha &= x^{(a)} A_1\, A_2, \\
# g &= \sigma(x^{(g)} G_1)\, G_2, & z &= x^{(v)} V_1\, V_2 .
# \end{aligned}
# $$
#
# The last of these is the logit of [the value residual](../5_layers_and_losses/12_rwkv7_gates.py#The-value-residual),
# which shares the value's mix. The first layer has no value residual: it hands its own $v$ to the later ones, as
# `v_first`. The middles grow with the square root of the width, by a rule of thumb from RWKV-7's authors. Published
# models differ here, so the sizes can be set.


# %% tags=["ops"] module="rwkv7.block"
class InnerWidths(NamedTuple):
    """The middles of the four low-rank maps, and of channel mixing."""

    w: int
    a: int
    v: int
    g: int
    ffn: int


def usual_inner_widths(D: int) -> InnerWidths:
    w, a, v, g = (32 * max(1, round(factor * math.sqrt(D) / 32)) for factor in (2.5, 2.5, 1.7, 5))
    return InnerWidths(w, a, v, g, 4 * D)


# %%
print(usual_inner_widths(768))

# %% [markdown]
# The weights have the names and shapes that they have in the official *checkpoints*, the files of trained weights, so
# that saving a model will need no translation. A *row*, a weight with one number for each feature, is stored as
# `[1, 1, D]`, and we view it as `[H, K]` where a kernel wants heads. The tokens go through the maps as one matrix,
# which spares the host a reshape at each matmul. The module `ln_x` holds the weight and the bias of the
# [gated group norm](../5_layers_and_losses/13_gated_group_norm.py).


# %% tags=["ops"] module="rwkv7.block"
def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def viewed(shape: tuple[int, ...], *tensors: Tensor) -> list[Tensor]:
    return [each.view(shape) for each in tensors]


class TimeMixing(nn.Module):
    def __init__(self, D: int, K: int, inner: InnerWidths, is_first: bool) -> None:
        super().__init__()
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (parameter(1, 1, D) for _ in range(6))
        self.w0, self.w1, self.w2 = parameter(1, 1, D), parameter(D, inner.w), parameter(inner.w, D)
        self.a0, self.a1, self.a2 = parameter(1, 1, D), parameter(D, inner.a), parameter(inner.a, D)
        if not is_first:
            self.v0, self.v1, self.v2 = parameter(1, 1, D), parameter(D, inner.v), parameter(inner.v, D)
        self.g1, self.g2 = parameter(D, inner.g), parameter(inner.g, D)
        self.k_k, self.k_a, self.r_k = parameter(1, 1, D), parameter(1, 1, D), parameter(D // K, K)
        self.receptance, self.key, self.value, self.output = (nn.Linear(D, D, bias=False) for _ in range(4))
        self.ln_x = nn.GroupNorm(D // K, D, eps=64e-5)

    def forward(
        self,
        parts: Parts,
        x: Tensor,
        v_first: Tensor | None,
        cache: Tensor | None,
        S: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> Any:
        delta, cache = parts.shift(x, cu_seqlens, cache, output_cache=True)
        (B, T, D), (H, K) = x.shape, self.r_k.shape
        mixes = self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g
        xr, xw, xk, xv, xa, xg = parts.mix(x.flatten(0, 1), delta.flatten(0, 1), *mixes)
        r, k, v = viewed((B, T, H, K), self.receptance(xr), self.key(xk), self.value(xv))
        zw, za, g = viewed(
            r.shape, (xw @ self.w1).tanh() @ self.w2, xa @ self.a1 @ self.a2, (xg @ self.g1).sigmoid() @ self.g2
        )
        if v_first is None:
            v_first = v
        else:
            v = parts.blend(v, v_first, (xv @ self.v1 @ self.v2).view_as(v), self.v0.view(H, K))
        w, k, a, b = parts.prepare(k, zw, za, *viewed((H, K), self.w0, self.a0, self.k_k, self.k_a))
        o, S = parts.recur(r, w, k, v, a, b, S, cu_seqlens)
        y = self.finish(parts, o, r, k, v, g)
        return self.output(y.reshape(B, T, D)), v_first, cache, S

    def finish(self, parts: Parts, o: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        norm, (B, T, H, K) = self.ln_x, o.shape
        if parts.may_fuse(norm, nn.GroupNorm) and norm.num_groups == H and norm.bias is not None:
            return parts.finish(o, r, k, v, g, self.r_k, *viewed((H, K), norm.weight, norm.bias), norm.eps)
        normalised = norm(o.reshape(B * T, H * K)).reshape(o.shape)
        return parts.gate(normalised, r, k, self.r_k, v, g).to(o.dtype)


# %% [markdown]
# ## Channel mixing, and the block
#
# Channel mixing is [a single operator](../5_layers_and_losses/11_channel_mixing.py). An `nn.Linear` stores its matrix
# transposed, which costs nothing to undo. The operator has no bias, so a map with one is called, even if it is plain.


# %% tags=["ops"] module="rwkv7.block"
class ChannelMixing(nn.Module):
    def __init__(self, D: int, F: int) -> None:
        super().__init__()
        self.x_k, self.key, self.value = parameter(1, 1, D), nn.Linear(D, F, bias=False), nn.Linear(F, D, bias=False)

    def forward(self, parts: Parts, x: Tensor, cache: Tensor | None, cu_seqlens: Tensor | None) -> Any:
        key, value = self.key, self.value
        if all(parts.may_fuse(each, nn.Linear) and each.bias is None for each in (key, value)):
            return parts.channel_mix(x, cache, self.x_k, key.weight.T, value.weight.T, cu_seqlens=cu_seqlens)
        delta, cache = parts.shift(x, cu_seqlens, cache, output_cache=True)
        return channel_mix_with(key, value, x, delta, self.x_k), cache


# %% [markdown]
# Each half reads the normalised residual, and adds its result to it. Our norm
# [does the adding](../5_layers_and_losses/03_add_norm_forward.py) as well, so a block does not add its last result. It
# hands that on, together with the residual, and the next norm adds it. The first block has nothing to add, but has one
# more norm, `ln0`, for the embeddings.

# %% tags=["figure"]
lab.draw_flow(
    "A block takes a result and the residual, and hands on its own last result without adding it",
    [
        [lab.Step("ln1: add and normalise", 0, 12, 2, {3: "the last block's result", 10: "residual"})],
        [lab.Step("att: time mixing", 0, 7, 3, {3: "x"})],
        [lab.Step("ln2: add and normalise", 0, 12, 2, {3: "", 10: "residual"})],
        [lab.Step("ffn: channel mixing", 0, 7, 4, {3: "x"})],
        [lab.Step("the next block's ln1", 0, 12, inputs={3: "", 10: "residual"})],
    ],
)

# %% [markdown]
# All that a block remembers of the past is its *state*, which is three tensors: the
# [cache](../5_layers_and_losses/10_token_shift.py) of time mixing, the recurrence's $S$, and the cache of channel
# mixing.
#
# Under autocast, the weights are `float32`, and so are the embeddings. The residual stays so, which keeps its long sum
# accurate. But a norm's output has the dtype of its `x`, which in the first block is an embedding. So we round it to 16
# bits before time mixing, to be like that of every later block.


# %% tags=["ops"] module="rwkv7.block"
State = list[tuple[Tensor, Tensor, Tensor]]  # of every block


def add_norm(parts: Parts, norm: nn.LayerNorm, x: Tensor, residual: Tensor | None, prenorm: bool = False) -> Any:
    if parts.may_fuse(norm, nn.LayerNorm) and norm.elementwise_affine:
        return parts.add_norm(x, residual, norm.weight, norm.bias, 0.0, norm.eps, prenorm=prenorm)
    residual = x if residual is None else (residual + x).to(residual.dtype)
    y = norm(residual).to(x.dtype)
    return (y, residual) if prenorm else y


class Block(nn.Module):
    def __init__(self, D: int, K: int, inner: InnerWidths, is_first: bool) -> None:
        super().__init__()
        self.ln0, self.ln1, self.ln2 = nn.LayerNorm(D) if is_first else None, nn.LayerNorm(D), nn.LayerNorm(D)
        self.att, self.ffn = TimeMixing(D, K, inner, is_first), ChannelMixing(D, inner.ffn)

    def forward(
        self,
        parts: Parts,
        x: Tensor,
        residual: Tensor | None,
        v_first: Tensor | None,
        state: Any,
        cu_seqlens: Tensor | None,
    ) -> Any:
        time_cache, S, channel_cache = state or (None, None, None)
        if self.ln0 is not None:
            x = add_norm(parts, self.ln0, x, None)
        x, residual = add_norm(parts, self.ln1, x, residual, prenorm=True)
        x, v_first, time_cache, S = self.att(parts, x.to(matmul_dtype(x)), v_first, time_cache, S, cu_seqlens)
        x, residual = add_norm(parts, self.ln2, x, residual, prenorm=True)
        x, channel_cache = self.ffn(parts, x, channel_cache, cu_seqlens)
        return x, residual, v_first, (time_cache, S, channel_cache)


# %% [markdown]
# ## Where training starts
#
# RWKV-7 is particular about its initial weights. The numbers were found by its authors' experiments, and we take them
# as they are. But three ideas can be seen in them.
#
# **A block starts by doing nothing.** The last matrix of each half is zero, so the residual passes through unchanged,
# however deep the model is. The first matrix of each low-rank map is zero too, so at first those maps ignore the token.
# The other matrices are random and orthogonal.
#
# **The features start out different.** A feature's mix and decay follow from its place in the row. The first features
# look at the previous token and remember for long, and the last look at this token and forget quickly. A zigzag spreads
# the decays within each head, too.
#
# **Deeper layers look further.** They start with slower decays, and take less from the previous token. In the code,
# `depth` rises from 0 to 1 over the layers, and `height` falls from 1 to nearly 0.
#
# A weight may be *sharded*, with a slice in each of several processes. A slice cannot be made orthogonal alone, so we
# make each weight whole, and the runtime's `fill_from_whole` copies in whatever part this process holds.


# %% tags=["ops"] module="rwkv7.block"
def initial_rows(D: int, K: int, layer: int, layers: int) -> dict[str, Tensor]:
    d, depth, height = torch.arange(D, dtype=torch.float32), layer / max(layers - 1, 1), 1 - layer / layers
    ramp, within_head = torch.linspace(0, 1, D, dtype=torch.float32), torch.linspace(-1, 1, K, dtype=torch.float32)
    zigzag = (within_head * within_head.abs()).repeat(D // K)
    powers = {"r": 0.2, "w": 0.9, "k": 0.7, "v": 0.7, "a": 0.9, "g": 0.2}
    return {f"att.x_{name}": 1 - (d / D) ** (power * height) for name, power in powers.items()} | {
        "att.w0": -5.5 + 6 * ramp ** (1 + depth**0.3) + 2.5 * zigzag,
        "att.a0": -0.39 + 0.4 * ramp + 0.3 * zigzag,
        "att.v0": 0.93 - 0.4 * ramp,
        "att.k_k": 0.76 - 0.1 * ramp,
        "att.k_a": torch.full_like(d, 1.02),
        "att.r_k": torch.full_like(d, -0.04),
        "att.ln_x.weight": torch.full_like(d, ((layer + 1) / layers) ** 0.7),
        "ffn.x_k": 1 - (d / D) ** (height**4),
    }


def fill_orthogonally(weight: Tensor, gain: float) -> None:
    """By way of float32, since there is no QR decomposition in 16 bits."""
    whole = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
    fill_from_whole(weight, nn.init.orthogonal_(whole, gain))


ORTHOGONAL_GAINS = {"att.receptance.weight": 1, "att.key.weight": 0.1, "att.value.weight": 1, "ffn.key.weight": 1}
START_AT_ONE = "ln0.weight", "ln1.weight", "ln2.weight"
START_AT_ZERO = "att.w1", "att.a1", "att.v1", "att.g1", "att.output.weight", "ffn.value.weight"


@torch.no_grad()
def initialise_block(block: Any, layer: int, layers: int) -> None:
    H, K = block.att.r_k.shape
    rows = initial_rows(H * K, K, layer, layers)
    for wrapped_name, weight in block.named_parameters():
        name = without_wrappers(wrapped_name)
        if name in rows:
            fill_from_whole(weight, rows[name].view(weight.shape))
        elif name in ("att.w2", "att.a2", "att.v2", "att.g2"):
            fill_orthogonally(weight, 0.1 * math.sqrt(max(weight.shape[0] / weight.shape[1], 1)))
        elif name in ORTHOGONAL_GAINS:
            fill_orthogonally(weight, ORTHOGONAL_GAINS[name])
        elif name in START_AT_ONE:
            weight.fill_(1)
        elif name in START_AT_ZERO or name.endswith(".bias"):
            weight.zero_()
        else:
            raise ValueError(f"blocks.{layer}.{name} has no published initial value; reset a model before adapting it")


# %% [markdown]
# A feature with the decay $w$ forgets all but $1/e$ in $-1/w$ tokens. Here is that time for four heads of 64, at the
# start of training. It ranges from two tokens to thousands, and each tooth is one head's zigzag.

# %% tags=["figure"]
decays = {
    name: (1 / (math.exp(-0.5) * initial_rows(256, 64, layer, 12)["att.w0"].sigmoid())).tolist()
    for name, layer in {"the first layer": 0, "the last layer": 11}.items()
}
lab.plot_lines("How long each feature remembers, before training", "feature", "tokens", decays)

# %% [markdown]
# ## Checks
#
# Those zeros are a trap for a check. With the last matrix at zero, a block's output is zero whatever is wrong before
# it. So the checks first add noise to every weight.


# %% fold="Noise for the weights" tags=["checks"] module="rwkv7.block"
@torch.no_grad()
def randomised(module: Any) -> Any:
    """Noise in every weight, scaled so that activations stay near 1."""
    for name, weight in module.named_parameters():
        inputs = weight.shape[-1] if name.endswith(".weight") else weight.shape[0]
        is_matrix = weight.ndim == 2 and not name.endswith(("r_k", "emb.weight"))
        weight += torch.randn_like(weight) * (0.5 / math.sqrt(inputs) if is_matrix else 0.2)
    return module


def with_weights(module: Any, weights: dict[str, Tensor]) -> Any:
    """Put these tensors in the parameters' places, so that a module can be checked like a function of them."""
    for name, weight in weights.items():
        owner, _, own_name = name.rpartition(".")
        module.get_submodule(owner)._parameters[own_name] = weight
    return module


# %% [markdown]
# We check a block that is not the first, and has a past. Its outputs, its new state and the gradient of everything must
# agree with the plain block's in `float64`. A result has now been through some twenty steps that each round, so the
# tolerance is wider than an operator's.


# %% tags=["checks"] module="rwkv7.block"
def block_inputs(shape: tuple[int, ...], dtype: torch.dtype, lengths: list[int] | None) -> tuple[Block, dict[str, Any]]:
    B, T, H, K = shape
    block = Block(H * K, K, InnerWidths(8, 12, 4, 16, 3 * H * K), is_first=False)
    x, cu_seqlens = lab.sequences((B, T, H * K), dtype, lengths)
    initialise_block(block, 1, 2)
    N, weights = count_sequences(x, cu_seqlens), dict(randomised(block).to(lab.DEVICE, dtype).named_parameters())
    tensors = {
        "x": x,
        "residual": torch.randn_like(x),
        "v_first": lab.randn(*shape, dtype=dtype),
        "S": lab.randn(N, H, K, K),
    }
    caches = {name: lab.randn(N, H * K, dtype=dtype) for name in ("time_cache", "channel_cache")}
    return block, tensors | caches | weights | {"cu_seqlens": cu_seqlens}


def run_block(block: Block, parts: Parts, **inputs: Any) -> tuple[Tensor, ...]:
    x, residual, v_first, cu_seqlens = map(inputs.pop, ["x", "residual", "v_first", "cu_seqlens"])
    state = tuple(map(inputs.pop, ["time_cache", "S", "channel_cache"]))
    x, residual, _, state = with_weights(block, inputs)(parts, x, residual, v_first, state, cu_seqlens)
    return x, residual, *state


@lab.check(
    lab.case(shape=(1, 19, 2, 16), lengths=[17, 0, 2]),
    lab.case(shape=(2, 1, 2, 16)),
    lab.full_size(shape=(2, 300, 4, 64), dtype=BF16),
)
def block_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, parts: Parts = KERNELS
) -> None:
    block, inputs = block_inputs(shape, dtype, lengths)
    ours, plain = (functools.partial(run_block, block, each) for each in (parts, PLAIN))
    lab.assert_matches_reference(ours, plain, roundings=16, **inputs)


# %% [markdown]
# That check leans on the plain chunks, so we hold them in turn against the token-by-token reference.


# %% tags=["checks"] module="rwkv7.block"
@lab.check(lab.case(B=2, lengths=None), lab.case(B=1, lengths=[33, 0, 37]), lab.case(B=1, lengths=[0, 64, 1, 5, 0]))
def plain_chunks_match_reference(B: int, lengths: list[int] | None) -> None:
    (r, cu_seqlens), N = lab.sequences((B, 70, 2, 8), FP32, lengths), len(lengths or range(B))
    w, k, a, b = prepare_rwkv7_ref(*lab.randn(3, *r.shape), *lab.randn(4, 2, 8))
    inputs: Any = {"r": r, "w": w, "k": k, "v": torch.randn_like(r), "a": a, "b": b, "S": lab.randn(N, 2, 8, 8)}

    def by_tokens(S: Tensor, **others: Any) -> Any:
        return fused_recurrent_rwkv7_ref(**others, scale=1.0, initial_state=S)

    lab.assert_matches_reference(recur_plainly, by_tokens, **inputs, cu_seqlens=cu_seqlens)


# %%
lab.run(block_matches_reference, plain_chunks_match_reference)

# %% [markdown]
# Here is a fault of wiring that no check of an operator could see: a recurrence that is never given its state.


# %%
def forgetful(r, w, k, v, a, b, S, cu_seqlens):
    return recur_plainly(r, w, k, v, a, b, 0 * S, cu_seqlens)


with lab.rejected():
    block_matches_reference.function(shape=(2, 5, 2, 16), parts=dataclasses.replace(PLAIN, recur=forgetful))

# %% [markdown]
# A mistake in `Block` itself would be in both versions, and would pass. For that we need a model that someone else
# wrote, and [we will have one](06_checkpoints.py#Checks) once we can save a checkpoint.
#
# ## Takeaways
#
# - Write a model once, and pass it the functions to use. The reference is then never out of date.
# - Fuse a module only when calling it would do nothing else.
# - Give the weights the names that other programs use, and a checkpoint needs no translation.
# - Randomise every weight before a check, as a good initialisation hides faults.
#
# ## Exercises
#
# **1.** How many weights does a block have, as a multiple of $D^2$? And with heads of 64, how many numbers are in its
# state for one sequence?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Time mixing has four square matrices, and channel mixing two of $4 D^2$ each. So it is $12 D^2$, and at $D = 768$ the
# low-rank maps add $0.75\, D^2$. The state is $H K^2 + 2 D = 66\, D$ numbers. A transformer's layer keeps a key
# and a value, $2 D$ numbers, for each token. That is its *KV cache*, and it draws level after 33 tokens.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
block = Block(768, 64, usual_inner_widths(768), is_first=False)
assert 12.75 < sum(each.numel() for each in block.parameters()) / 768**2 < 12.8

# %% [markdown]
# **2.** Take any block but the first. Which of its weights get a gradient that is not zero, in the very first step of
# training?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Only the last matrix of each half. Every other weight reaches the loss through one of those two, which are zero. After
# that step they are zero no longer, and most of the others start to learn. The second matrices of the decay, the rate
# and the value residual wait one step more, since their input is zero until the first matrices have moved.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
block = Block(32, 16, usual_inner_widths(32), is_first=False)
initialise_block(block, 1, 2)
x, residual, _, _ = block(PLAIN, torch.randn(1, 9, 32), None, torch.randn(1, 9, 2, 16), None, None)
(x + residual).square().sum().backward()
assert [name for name, each in block.named_parameters() if each.grad.any()] == ["att.output.weight", "ffn.value.weight"]

# %% [markdown]
# ## Sources
#
# - The block is that of Bo Peng and others,
#   [RWKV-7 "Goose" with Expressive Dynamic State Evolution](https://arxiv.org/abs/2503.14456).
# - Its details, the weights' names, the widths and the initial values are those of the
#   [training code](https://github.com/BlinkDL/RWKV-LM/tree/main/RWKV-v7/train_temp) in RWKV-LM.
