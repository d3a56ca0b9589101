# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Several matrices times their vectors, in one launch."""

import torch

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.ops.rwkv7.gemv import Map, by_gemv


@lab.check(lab.case(B=2, D=1100, with_squared_relu=False), lab.case(B=1, D=5, with_squared_relu=True))
def gemv_matches_matmuls(B: int, D: int, with_squared_relu: bool) -> None:
    weights = lab.randn(8, D), lab.randn(7, D), lab.randn(D, 1).T, lab.randn(D, 9).T
    maps = [Map(lab.randn(B, D), each) for each in weights]
    expected = torch.cat([each.x.double() @ each.weight.double().T for each in maps], dim=1)
    expected = expected.relu().square() if with_squared_relu else expected
    lab.assert_close(torch.cat(list(by_gemv(*maps, with_squared_relu=with_squared_relu)), dim=1), expected, dtype=FP32)
