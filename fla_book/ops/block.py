# Extracted from chapters/34_block.py. Edit there, and run `fla-book extract`.
"""The block, piece by piece: references, kernels and operators."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_book.ops.add_norm_forward import dropout_add_layer_norm_ref
from fla_book.ops.channel_mixing import channel_mixing_rwkv7, channel_mixing_rwkv7_torch
from fla_book.ops.chunk_rwkv7 import chunk_rwkv7
from fla_book.ops.dplr_weights import dplr_chunk, weights_by_one_split
from fla_book.ops.dropout_add_norm import dropout_add_layer_norm
from fla_book.ops.finding_chunks import count_sequences
from fla_book.ops.finishing import finish_rwkv7, finish_rwkv7_ref
from fla_book.ops.linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_ref
from fla_book.ops.mixing import fused_addcmul_rwkv7, torch_addcmul_rwkv7
from fla_book.ops.preparation import blend_values, blend_values_ref, prepare_rwkv7, prepare_rwkv7_ref
from fla_book.ops.recurrence_backward import fused_recurrent_rwkv7, fused_recurrent_rwkv7_ref
from fla_book.ops.token_shift import each_sequence, token_shift, token_shift_ref
from fla_book.runtime import accumulator_dtype, product_dtype


def recur(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, S: Tensor | None, cu_seqlens: Tensor | None
) -> Any:
    if v.shape[0] * v.shape[1] <= count_sequences(v, cu_seqlens):
        return fused_recurrent_rwkv7(r, w, k, v, a, b, 1.0, S, True, cu_seqlens)
    return chunk_rwkv7(r, w, k, v, a, b, 1.0, S, True, cu_seqlens, lower_bound=-0.61)


def walk_in_chunks(v: Tensor, r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, S: Tensor) -> Any:
    chunks, outputs = (each.to(S.dtype).transpose(1, 2).split(32, dim=2) for each in (r, w, k, v, a, b)), []
    for r_c, w_c, k_c, v_c, a_c, b_c in zip(*chunks, strict=True):
        o_hat, S = dplr_chunk(S, torch.cat([a_c, r_c], 2), torch.cat([b_c, k_c], 2), v_c, w_c, weights_by_one_split)
        outputs.append(o_hat[:, :, v_c.shape[2] :])
    return torch.cat(outputs, dim=2).transpose(1, 2).to(v.dtype), S


def recur_plainly(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, S: Tensor | None, cu_seqlens: Tensor | None
) -> Any:
    N, (B, T, H, K), wide = count_sequences(v, cu_seqlens), v.shape, accumulator_dtype(v.dtype)
    with torch.autocast(v.device.type, enabled=False):
        if B * T <= N:
            return fused_recurrent_rwkv7_ref(r, w, k, v, a, b, 1.0, S, True, cu_seqlens)
        S = v.new_zeros(N, H, K, K, dtype=wide) if S is None else S.to(wide)
        return each_sequence(walk_in_chunks, [v, r, w, k, a, b], S, cu_seqlens)


@dataclasses.dataclass(frozen=True)
class Parts:
    add_norm: Callable[..., Any]
    shift: Callable[..., Any]
    mix: Callable[..., Any]
    prepare: Callable[..., Any]
    blend: Callable[..., Any]
    recur: Callable[..., Any]
    finish: Callable[..., Any]
    channel_mix: Callable[..., Any]
    loss: Callable[..., Any]


KERNELS = Parts(
    dropout_add_layer_norm,
    token_shift,
    fused_addcmul_rwkv7,
    prepare_rwkv7,
    blend_values,
    recur,
    finish_rwkv7,
    channel_mixing_rwkv7,
    linear_cross_entropy,
)
PLAIN = Parts(
    dropout_add_layer_norm_ref,
    token_shift_ref,
    torch_addcmul_rwkv7,
    prepare_rwkv7_ref,
    blend_values_ref,
    recur_plainly,
    finish_rwkv7_ref,
    channel_mixing_rwkv7_torch,
    linear_cross_entropy_ref,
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
        y = parts.finish(o, r, k, v, g, self.r_k, *viewed((H, K), self.ln_x.weight, self.ln_x.bias), self.ln_x.eps)
        return self.output(y.reshape(B, T, D)), v_first, cache, S


def matrix_of(name: str, linear: nn.Linear) -> Tensor:
    if type(linear).forward is not nn.Linear.forward or linear.bias is not None:
        raise TypeError(f"{name} must be a plain nn.Linear with no bias; to adapt it, use torch.nn.utils.parametrize")
    return linear.weight


class ChannelMixing(nn.Module):
    def __init__(self, D: int, F: int) -> None:
        super().__init__()
        self.x_k, self.key, self.value = parameter(1, 1, D), nn.Linear(D, F, bias=False), nn.Linear(F, D, bias=False)

    def forward(self, parts: Parts, x: Tensor, cache: Tensor | None, cu_seqlens: Tensor | None) -> Any:
        Wk, Wv = matrix_of("ffn.key", self.key).T, matrix_of("ffn.value", self.value).T
        return parts.channel_mix(x, cache, self.x_k, Wk, Wv, cu_seqlens=cu_seqlens)


def add_norm(parts: Parts, norm: nn.LayerNorm, x: Tensor, residual: Tensor | None, prenorm: bool = False) -> Any:
    return parts.add_norm(x, residual, norm.weight, norm.bias, 0.0, norm.eps, prenorm=prenorm)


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
        x, v_first, time_cache, S = self.att(parts, x.to(product_dtype(x)), v_first, time_cache, S, cu_seqlens)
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
    weight.copy_(nn.init.orthogonal_(torch.empty_like(weight, dtype=torch.float32), gain))


@torch.no_grad()
def initialise_block(block: Any, layer: int, layers: int) -> None:
    H, K = block.att.r_k.shape
    rows = initial_rows(H * K, K, layer, layers)
    for name, weight in block.named_parameters():
        if name in rows:
            weight.copy_(rows[name].view_as(weight))
        elif name.endswith(("w2", "a2", "v2", "g2")):
            fill_orthogonally(weight, 0.1 * math.sqrt(max(weight.shape[0] / weight.shape[1], 1)))
        elif name in ("att.receptance.weight", "att.key.weight", "att.value.weight", "ffn.key.weight"):
            fill_orthogonally(weight, 0.1 if name == "att.key.weight" else 1)
        else:
            weight.fill_(name in ("ln0.weight", "ln1.weight", "ln2.weight"))  # and zeros for the rest
