"""Prompts of unequal length, and stop tokens. The chapter checks their draws against those of each prompt alone."""

import pytest
import torch

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7 import generating

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], b"\x08", torch.tensor([9, 10, 11], dtype=torch.int32)]


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = random_model(50, 16, 2, 16, kind=RWKV7)
    model.kernels = False
    return model


def as_lists(texts):
    return [each.tolist() for each in texts]


@pytest.mark.parametrize("is_hooked", [False, True])
def test_prompts_that_are_read_in_pieces_go_on_from_their_own_states(model, monkeypatch, is_hooked):
    read, before = [], lab.labels(50, 3, 4)
    texts = [[*start, *map(int, each)] for start, each in zip(before.tolist(), PROMPTS, strict=True)]
    alone, state = [model.generate(each, 5, temperature=0)[4:] for each in texts], model(before)[1]
    monkeypatch.setattr(generating, "PROMPT_PIECE", 4)
    if is_hooked:
        model.register_forward_pre_hook(lambda module, inputs: read.append(inputs[0].numel()))
    assert as_lists(model.generate_batch(PROMPTS, 5, temperature=0, state=state)) == as_lists(alone)
    assert read == ([4, 4, 3, 3, 3, 3, 3] if is_hooked else [])


def test_a_row_ends_with_its_stop_token_and_the_batch_with_its_last_row(model, monkeypatch):
    def scripted(*args):
        return torch.tensor(next(draws), device=lab.DEVICE)[:, None]

    script = [[5, 0], [6, 7], [9, 9], [8, 8]]
    monkeypatch.setattr(generating, "draw_tokens", scripted)
    draws = iter(script)
    assert as_lists(model.generate_batch([[0, 1], [9]], 4, stop_tokens={0, 9})) == [[0, 1, 5, 6, 9], [9, 0]]
    draws = iter(script)
    assert model.generate([[0], [9]], 4, stop_tokens=[0, 9]).tolist() == [[0, 5, 6, 9], [9, 0, 0, 0]]
    assert list(draws) == [[8, 8]]


def test_no_new_tokens(model):
    assert as_lists(model.generate_batch([[1, 2], [3]], 0, stop_tokens=[0])) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate([[1], [1, 2]], 1), "use generate_batch"),
        (lambda model: model.generate_batch([], 1), "prompts holds no prompts"),
        (lambda model: model.generate_batch([1, 2], 1), "prompts holds no prompts"),
        (lambda model: model.generate_batch([[1], []], 1), r"prompts\[1\] has shape \[0\]"),
        (lambda model: model.generate_batch(["a", "b"], 1), r"prompts\[0\] is of type str"),
        (lambda model: model.stream([[1], [2, 50]], 1), r"prompt\[1\] holds 50"),
        (lambda model: model.stream([1], 1, stop_tokens=0), "stop_tokens is 0; expected a list"),
        (lambda model: model.stream([1], 1, stop_tokens=[50]), "a stop token is 50; expected at most 49"),
        (lambda model: model.stream([1], 1, stop_tokens=[[1, 2]]), "a stop token is of type list"),
        (lambda model: model.stream(PROMPTS, 1, generator=[torch.Generator()]), "one for each of the 3 prompts"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)
