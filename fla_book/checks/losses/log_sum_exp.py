# Extracted from chapters/5_layers_and_losses/05_log_sum_exp.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The online log-sum-exp of a row of logits."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.losses.log_sum_exp import LossOptions, merge_summaries, summarise_slice
from fla_book.runtime import accumulator_dtype


def adjust_ref(x: Tensor, scale: float, cap: float | None) -> Tensor:
    return scale * x if cap is None else cap * torch.tanh(scale * x / cap)


@lab.check(
    lab.case(V=1),
    lab.case(V=20000, spread=100),
    lab.case(V=20000, forbidden=19000, ranks=2),
    lab.case(V=300, ranks=3, smoothing=0.1, scale=0.5),
    lab.case(V=300, spread=10, cap=5.0, smoothing=0.1, dtype=torch.float64),
    lab.case(V=300, cap=1000.0, dtype=torch.float64),
    lab.case(V=300, cap=1000.0),
    lab.full_size(V=262144, ranks=4, smoothing=0.1, dtype=torch.bfloat16),
)
def summary_matches_torch(
    V: int, ranks: int = 1, spread: float = 1, forbidden: int = 0, dtype: torch.dtype = torch.float32, **chosen: Any
) -> None:
    x, target, options = spread * lab.randn(3, V, dtype=dtype), lab.labels(V - forbidden, 3), LossOptions(**chosen)
    x[:, :forbidden], target = -torch.inf, target + forbidden
    slices = [part.contiguous() for part in x.chunk(ranks, dim=1)]
    parts = [summarise_slice(part, target, rank, ranks, options) for rank, part in enumerate(slices)]
    m, s, z_y, z_mean = merge_summaries(torch.stack(parts)).unbind(-1)

    z, wide = adjust_ref(x.double(), options.scale, options.cap), accumulator_dtype(dtype)
    lab.assert_close(m + s.log(), z.logsumexp(1), dtype=wide)
    lab.assert_close(z_y, z.gather(1, target[:, None])[:, 0], dtype=wide)
    if options.smoothing:
        lab.assert_close(z_mean, z.mean(1), dtype=wide)


@lab.check()
def summary_knows_the_edges_of_its_slice() -> None:
    x, target = lab.randn(8, 4), torch.tensor([-1, 0, 3, 4, 7, 8, 11, 12], device=lab.DEVICE)
    _, s, z_y, _ = summarise_slice(x, target, 1, 3, LossOptions()).unbind(-1)  # it holds classes 4 to 7 of 12
    assert z_y.tolist() == [0, 0, 0, x[3, 0], x[4, 3], 0, 0, 0]
    assert s.isnan().tolist() == [True, *[False] * 6, True]


@lab.check()
def only_the_ignored_label_is_special() -> None:
    x, target = lab.randn(2, 4), torch.tensor([-1, 0], device=lab.DEVICE)
    m, s, _, _ = summarise_slice(x, target, 0, 1, LossOptions(ignore_index=-1)).unbind(-1)
    assert not s[0].isnan()
    lab.assert_close(m[1] + s[1].log(), x[1].logsumexp(0))


@lab.check()
def tanh_is_exact_near_zero() -> None:
    x = torch.tensor([[0.031]], dtype=torch.float64, device=lab.DEVICE)
    z_y = summarise_slice(x, torch.tensor([0], device=lab.DEVICE), 0, 1, LossOptions(cap=1.0))[:, 2]
    lab.assert_close(z_y, x[0].tanh(), tolerance=1e-12)
