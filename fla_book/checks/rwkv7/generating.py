# Extracted from chapters/6_models/04_generating.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Sampling and writing, for one prompt or several."""

from typing import Any

import torch

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7.generating import GeneratingModel, draw_tokens


@lab.check(
    lab.case(sizes=(50, 16, 2, 16), B=1, T=3, count=3),
    lab.case(sizes=(50, 32, 2, 16), B=2, T=1, count=9, kernels=False),
    lab.full_size(sizes=(65536, 768, 12, 64), B=3, T=5000, count=40, dtype=BF16),
    lab.full_size(sizes=(256, 256, 4, 64), B=1, T=1, count=40, autocast=True),
)
def greedy_tokens_are_the_likeliest(
    sizes: Any, B: int, T: int, count: int, kernels: bool = True, dtype: torch.dtype = FP32, autocast: bool = False
) -> None:
    model = random_model(*sizes, kind=GeneratingModel).to(dtype).requires_grad_(False)  # type: ignore[misc]
    model.kernels, prompt = kernels, lab.labels(sizes[0], B, T)
    with torch.autocast(lab.DEVICE.type, BF16, enabled=autocast):
        text = model.generate(prompt, count, temperature=0)
        logits = model.head(model.features(text[:, :-1])[0][:, T - 1 :])
    lab.assert_close(text[:, :T], prompt)
    lab.assert_close(
        logits.gather(2, text[:, T:, None]), logits.amax(2, keepdim=True), tolerance=2 * lab.TOLERANCES[logits.dtype]
    )


@lab.check(
    lab.case(temperature=1, top_p=0.8, expected=[0.15, 0.5, 0, 0.25, 0]),
    lab.case(temperature=0.5, top_p=1, expected=[0.15**2, 0.5**2, 0.04**2, 0.25**2, 0.06**2]),
    lab.case(temperature=1e-20, top_p=1, expected=[0, 1, 0, 0, 0]),
    lab.case(temperature=9, top_p=1e-9, expected=[0, 1, 0, 0, 0]),
)
def draws_have_the_right_shares(temperature: float, top_p: float, expected: list[float]) -> None:
    p, weights = torch.tensor([[0.15, 0.5, 0.04, 0.25, 0.06], expected], device=lab.DEVICE)
    shares = draw_tokens(p.log().expand(50_000, 5), temperature, top_p).flatten().bincount(minlength=5) / 50_000
    lab.assert_close(shares, weights / weights.sum(), tolerance=0.02)


@lab.check(lab.case(lengths=[3, 1], count=2, kernels=True), lab.case(lengths=[5, 1, 40, 2], count=9, kernels=False))
def prompts_get_what_they_get_alone(lengths: list[int], count: int, kernels: bool, batched: Any = list) -> None:
    model, prompts = random_model(D=16, kind=GeneratingModel), [lab.labels(50, each) for each in lengths]
    model.kernels = kernels
    own, again = ([torch.Generator(lab.DEVICE).manual_seed(seed) for seed in lengths] for _ in range(2))
    options = {"max_new_tokens": count, "temperature": 0.3, "stop_tokens": range(12)}
    together = model.generate_batch(given := batched(prompts), **options, generator=own)
    for n, prompt in enumerate(prompts):
        alone = model.generate(prompt, **options, generator=again[n])
        lab.assert_close(together[n][len(given[n]) :], alone[len(prompt) :], name=f"answer {n}")
