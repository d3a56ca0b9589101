# Extracted from chapters/6_models/01_block.py. Edit there, and run `fla-book extract`.
"""The block, and its initial weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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


def recur(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, S: Tensor | None, cu_seqlens: Tensor | None
) -> Any:
    if v.shape[0] * v.shape[1] <= count_sequences(v, cu_seqlens):
        return fused_recurrent_rwkv7(r, w, k, v, a, b, 1.0, S, True, cu_seqlens)
    return chunk_rwkv7(r, w, k, v, a, b, 1.0, S, True, cu_seqlens, lower_bound=-0.61)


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
