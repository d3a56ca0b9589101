"""The model under `torch.compile` and `torch.func`, and with padding after its last sequence."""

import copy

import pytest
import torch
from torch.func import functional_call, grad, stack_module_state, vmap

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:torch.searchsorted")


def small_model(kernels, layers=1):
    model = random_model(20, 16, layers, 16, kind=RWKV7)
    model.kernels = kernels
    return model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def loss_and_gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def assert_all_close(results, expected):
    for result, each in zip(results, expected, strict=True):
        lab.assert_close(result.flatten(), each.flatten(), tolerance=1e-4)


def test_the_plain_model_compiles_whole_and_follows_new_bounds():
    model, batch = small_model(kernels=False), lab.labels(20, 2, 1, 7).unbind()
    compiled = torch.compile(model.loss, fullgraph=True, backend="inductor" if batch[0].is_cuda else "eager")
    for lengths, stance in [([3, 4], "default"), ([5, 1], "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            losses = [each(*batch, lab.bounds_of(lengths)) for each in (compiled, model.loss)]
        assert_all_close(*(loss_and_gradients(model, each) for each in losses))
    if lab.DEVICE.type == "cpu":
        with pytest.raises(ValueError, match="cu_seqlens falls from 5 to 3"):
            compiled(*batch, torch.tensor([0, 5, 3]))


def test_the_plain_model_searches_only_whole_tensors(monkeypatch):
    """Torch 2.11's Inductor fails on a search of a slice, but only for a GPU."""
    searched, search = [], torch.searchsorted

    def watched(bounds, *args, **kwargs):
        searched.append(bounds)
        return search(bounds, *args, **kwargs)

    monkeypatch.setattr(torch, "searchsorted", watched)
    small_model(kernels=False)(lab.labels(20, 1, 7), None, lab.bounds_of([3, 4]))
    assert searched
    assert all(each.nbytes == each.untyped_storage().nbytes() for each in searched)


@pytest.mark.parametrize("lengths", [[33, 0, 32, 5], [1, 0, 1]], ids=str)
def test_packed_plain_sequences_go_on_from_their_states_as_if_apart(lengths):
    model, tokens = small_model(kernels=False), lab.labels(20, 1, sum(lengths))
    start = model(lab.labels(20, len(lengths), 2))[1]
    logits, state = model(tokens, start, lab.bounds_of(lengths).int())
    for n, (own_tokens, own_logits) in enumerate(zip(tokens.split(lengths, 1), logits.split(lengths, 1), strict=True)):
        expected_logits, expected_state = model(own_tokens, [[each[n : n + 1] for each in start[0]]])
        assert_all_close([own_logits, *(each[n] for each in state[0])], [expected_logits, *expected_state[0]])


@pytest.mark.parametrize(("kernels", "packed"), [(False, False), (False, True), (True, True)])
def test_per_sample_gradients(kernels, packed):
    model, (tokens, targets) = small_model(kernels), lab.labels(20, 2, 2, 1, 4)
    model.checkpointing = packed
    bounds = [torch.stack([lab.bounds_of([1, 3]), lab.bounds_of([2, 1])])] if packed else []

    def loss(weights, tokens, targets, cu_seqlens=None):
        return functional_call(model, weights, (tokens, None, cu_seqlens), {"targets": targets})[0]

    weights = {name: each.detach() for name, each in model.named_parameters()}
    gradients = vmap(lambda *sample: grad(loss)(weights, *sample))(tokens, targets, *bounds)
    model.kernels = False
    for n, sample in enumerate(zip(tokens, targets, *bounds, strict=True)):
        assert_all_close([each[n] for each in gradients.values()], loss_and_gradients(model, model.loss(*sample))[1:])


@pytest.mark.parametrize("kernels", [False, True])
def test_an_ensemble(kernels):
    models, tokens = [small_model(kernels=False) for _ in range(2)], lab.labels(20, 2, 1, 3)
    empty, (weights, _) = copy.deepcopy(models[0]).to("meta"), stack_module_state(models)
    empty.kernels = kernels
    ensemble = vmap(lambda weights, tokens: functional_call(empty, weights, tokens)[0])
    assert_all_close(ensemble(weights, tokens), [model(own)[0] for model, own in zip(models, tokens, strict=True)])
    if lab.DEVICE.type == "cpu":
        with pytest.raises(ValueError, match="tokens holds 20"):  # it would be the next model's token 0
            ensemble(weights, torch.tensor([[[20]], [[0]]]))


@pytest.mark.parametrize("kernels", [False, True])
def test_padding_affects_nothing(kernels):
    model, (tokens, targets), bounds = small_model(kernels), lab.labels(20, 2, 1, 8), lab.bounds_of([3, 0, 2])
    tokens[0, 5:], targets[0, 5:] = torch.tensor([[-1, 7, 99], [3, -1, 99]])
    loss, state = model(tokens, None, bounds, targets=targets)
    results = [*loss_and_gradients(model, loss), *state[0]]
    model.kernels = False
    loss, state = model(tokens[:, :5], None, bounds, targets=targets[:, :5])
    assert_all_close(results, [*loss_and_gradients(model, loss), *state[0]])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("lengths", [[3, 2], [0]], ids=str)
def test_padding_gets_zeros(bias, lengths):
    model, tokens, end = small_model(kernels=False), lab.labels(20, 1, 8), sum(lengths)
    model.head = torch.nn.Linear(16, 20, bias, device=lab.DEVICE)
    for call in (model, model.features):
        padded, expected = (call(each, None, lab.bounds_of(lengths))[0] for each in (tokens, tokens[:, :end]))
        lab.assert_close(padded[:, :end], expected)
        assert not padded[:, end:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [False, True])
def test_padding_does_not_make_the_host_wait(kernels):
    model, batch = small_model(kernels, layers=2), (*lab.labels(20, 2, 1, 80), lab.bounds_of([40, 9]))
    expected = loss_and_gradients(model, model.loss(*batch))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = loss_and_gradients(model, model.loss(*batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_close(results, expected)
