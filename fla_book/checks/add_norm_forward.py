# Extracted from chapters/09_add_norm_forward.py. Edit there, and run `fla-book extract`.
"""Dropout, residual and norm: checks and benchmarks."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.row_norms import BF16, FP16, FP32
from fla_book.ops.add_norm_forward import (
    NormOptions,
    add_norm,
    asked_for,
    dropout_add_layer_norm_ref,
    residual_dtype,
)
from fla_book.ops.dropout import draw_seed


def fused_forward(
    x0: Tensor,
    x1: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    *,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    rms: bool = False,
) -> Any:
    seed = draw_seed(x0.device) if dropout_p > 0 else None
    r_dtype = residual_dtype(x0, x1, residual_in_fp32) if prenorm else None
    options = NormOptions(dropout_p, epsilon, rms, r_dtype, torch.uint8 if return_dropout_mask else None, None, False)
    y, r, mask, _, _ = add_norm(x0, x1, weight, bias, rowscale, layerscale, seed, options)
    return asked_for(y, r, mask, prenorm, return_dropout_mask)


ALL = "x1 bias rowscale layerscale"


def norm_inputs(T: int, D: int, has: str, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3) -> dict[str, Any]:
    """`dtypes` are those of the input, the residual and the parameters."""
    x, r, w = dtypes
    kinds: dict[str, Any] = {
        "x0": (x, T, D),
        "x1": (r, T, D),
        "weight": (w, D),
        "bias": (w, D),
        "rowscale": (x, T),
        "layerscale": (w, D),
    }
    present = ["x0", "weight", *has.split()]
    return {
        name: lab.randn(*shape, dtype=dtype) if name in present else None for name, (dtype, *shape) in kinds.items()
    }


def assert_forward_matches(function: Any, inputs: dict[str, Any]) -> None:
    arguments = {"dropout_p": 0.0, "epsilon": 0.01} | inputs
    actual, native = (lab.evaluate(each, arguments, None) for each in (function, dropout_add_layer_norm_ref))
    exact = lab.evaluate_exactly(dropout_add_layer_norm_ref, arguments, None)
    assert actual.keys() == exact.keys()
    for name in exact:
        lab.assert_close(actual[name], exact[name], dtype=native[name].dtype, name=name)


@lab.check(
    lab.case(T=37, D=100, has=ALL, dropout_p=0.3, prenorm=True, return_dropout_mask=True),
    lab.case(T=5, D=64, has="", rms=True),
    lab.case(T=5, D=192, has="bias", dropout_p=0.1, prenorm=True, residual_in_fp32=True, dtypes=(FP16, FP16, FP32)),
    lab.case(T=5, D=300, has="x1 bias", offset=100, prenorm=True, dtypes=(BF16, BF16, BF16)),
    lab.full_size(T=8191, D=4096, has="x1 bias", dropout_p=0.1, prenorm=True, dtypes=(BF16, FP32, BF16)),
)
def add_norm_forward_matches_reference(
    T: int, D: int, has: str, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3, offset: float = 0, **options: Any
) -> None:
    inputs = norm_inputs(T, D, has, dtypes)
    if offset:
        inputs["x1"] += offset
    assert_forward_matches(fused_forward, inputs | options)
