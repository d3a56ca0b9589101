# Extracted from chapters/6_models/06_checkpoints.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The class `RWKV7`."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.language_model import in_flas_layout, random_model
from fla_book.ops.rwkv7.model import RWKV7


@lab.check(lab.case(layers=1, dtype=FP32, is_tuned=False), lab.case(layers=3, dtype=BF16, is_tuned=True))
def checkpoints_keep_every_bit(layers: int, dtype: torch.dtype, is_tuned: bool) -> None:
    model = random_model(layers=layers, dtype=dtype, kind=RWKV7)
    if is_tuned:
        nn.init.normal_(model.add_time_state())
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.pth"))
        loaded = RWKV7.load(Path(folder, "model.pth"), device=lab.DEVICE).state_dict()
    for name, weight in model.state_dict().items():
        lab.assert_close(loaded[name], weight.float(), tolerance=0, name=name)


@lab.check(lab.case(K=64), lab.case(K=8))
def flas_layout_gives_flas_logits(K: int, flas_epsilon: float | None = None) -> None:
    model, tokens = random_model(D=64, K=K, kind=RWKV7), lab.labels(50, 2, 9)
    model.kernels = False
    for block in model.blocks:
        block.att.ln_x.eps = flas_epsilon or K * 1e-5
    with tempfile.TemporaryDirectory() as folder:
        torch.save(in_flas_layout(model.state_dict()), Path(folder, "pytorch_model.bin"))
        loaded = RWKV7.load(folder, kernels=False, device=lab.DEVICE)
    lab.assert_close(loaded(tokens)[0], model(tokens)[0])


@lab.check(lab.case(lengths=[4, 0, 2]))
def every_sequence_starts_from_the_tuned_state(lengths: list[int]) -> None:
    model, tokens = random_model(D=16, kind=RWKV7).requires_grad_(False), lab.labels(50, 1, sum(lengths))
    time_state = nn.init.normal_(model.add_time_state().requires_grad_(), std=0.1)
    packed = model(tokens, None, lab.bounds_of(lengths))[0]
    model.kernels, cache = False, time_state.new_zeros(1, 16)
    start = [(cache, S.mT[None], cache) for S in time_state]
    apart = torch.cat([model(each, start)[0] for each in tokens.split(lengths, dim=1)], dim=1)
    lab.assert_close(packed, apart, tolerance=8 * lab.TOLERANCES[FP32])
    ours, expected = (torch.autograd.grad(each.square().sum(), time_state)[0] for each in (packed, apart))
    lab.assert_close(ours, expected, tolerance=16 * lab.TOLERANCES[FP32], name="gradient")
