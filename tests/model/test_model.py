"""The model under PyTorch's own tools, at its edges, and given bad input. Its values are checked in the chapters."""

import copy
import math

import pytest
import torch

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.runtime import recorded_launches


@pytest.fixture
def model():
    torch.manual_seed(0)
    return random_model(50, 16, 2, 16, kind=RWKV7)


def loss_and_gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def kernels_of(call):
    with recorded_launches() as launches:
        call()
    return {launch.kernel.__name__ for launch in launches}


@pytest.mark.parametrize("autocast", [False, True])
def test_compiles_whole(model, autocast):
    tokens, targets = lab.labels(50, 2, 1, 7)
    cu_seqlens, model.checkpointing = lab.bounds_of([3, 4]) if autocast else None, autocast
    compiled = torch.compile(model.loss, fullgraph=True, backend="inductor" if tokens.is_cuda else "aot_eager")
    with torch.autocast(lab.DEVICE.type, torch.bfloat16, enabled=autocast):
        losses = [each(tokens, targets, cu_seqlens) for each in (compiled, model.loss)]
    for ours, eager in zip(*(loss_and_gradients(model, each) for each in losses), strict=True):
        lab.assert_close(ours.flatten(), eager.flatten(), tolerance=0.05 if autocast else 1e-4)


def test_decoding_compiles_whole(model):
    tokens = lab.labels(50, 1, 1)
    with torch.no_grad():
        state = model(tokens)[1]
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        lab.assert_close(compiled(tokens, state)[0], model(tokens, state)[0])


def test_checkpointing_holds_less_and_changes_no_bit(model):
    tokens, targets = lab.labels(50, 2, 1, 5)
    results, held = [], []
    for model.checkpointing in (False, True):
        held.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda each: held[-1].append(each) or each, lambda each: each):
            loss = model.loss(tokens, targets)
        results.append(loss_and_gradients(model, loss))
    assert all(map(torch.equal, *results))
    assert len(held[1]) < len(held[0]) / 4


def test_each_job_gets_its_kernel(model):
    tokens = lab.labels(50, 1, 3)
    assert {"dplr_chunk_kernel", "cross_entropy_backward_kernel"} <= kernels_of(lambda: model.loss(tokens, tokens))
    assert {"dplr_chunk_kernel", "dplr_recurrent_kernel"} & kernels_of(lambda: model(tokens[:, :1])) == {
        "dplr_recurrent_kernel"
    }
    model.kernels = False
    assert kernels_of(lambda: model.loss(tokens, tokens).backward()) == set()
    assert not copy.deepcopy(model).kernels


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_no_tokens(model, kernels, shape):
    model.kernels, tokens = kernels, lab.labels(50, *shape)
    logits, state = model(tokens)
    assert logits.shape == (*shape, 50)
    assert not any(each.any() for layer in state for each in layer)
    assert model.loss(tokens, tokens) == 0


def test_initial_weights_are_the_published_ones():
    """Worked out by hand from the published formulas, for feature 48 of 64 in the second of three layers."""
    model = RWKV7(256, 64, 3, 32)
    att, ramp, zigzag = model.blocks[1].att, 48 / 63, (0.5 / 15.5) ** 2
    expected = {
        "x_r": 1 - 0.75 ** (0.2 * 2 / 3),
        "x_v": 1 - 0.75 ** (0.7 * 2 / 3),
        "w0": -6 + 6 * ramp ** (1 + 0.5**0.3) + 0.5 + 2.5 * zigzag,
        "a0": -0.19 + 0.3 * zigzag + 0.4 * (ramp - 0.5),
        "v0": 0.73 - 0.4 * (ramp - 0.5),
        "k_k": 0.71 - 0.1 * (ramp - 0.5),
        "k_a": 1.02,
        "r_k": -0.04,
        "ln_x.weight": (2 / 3) ** 0.7,
        "ln_x.bias": 0,
    }
    assert {name: att.get_parameter(name).flatten()[48].item() for name in expected} == pytest.approx(expected, 1e-5)
    for weight, gain in [(att.key.weight, 0.1), (att.value.weight, 1), (att.w2, 0.1), (model.head.weight, 1)]:
        assert torch.linalg.svdvals(weight).tolist() == pytest.approx([gain] * min(weight.shape), 1e-4)
    assert not any(each.any() for each in (att.w1, att.g1, att.output.weight, model.blocks[1].ffn.value.weight))
    assert 0 < model.emb.weight.abs().max() <= 1e-4
    assert RWKV7(1, 768, 1).inner_widths == (64, 64, 32, 128, 3072)


def test_resetting_sees_through_a_wrapper_and_refuses_a_weight_that_it_does_not_know(model):
    wrapped = copy.deepcopy(model)
    wrapped.blocks[1] = torch.compile(wrapped.blocks[1])
    for each in (model, wrapped):
        torch.manual_seed(1)
        each.reset_parameters()
    assert all(map(torch.equal, wrapped.parameters(), model.parameters()))
    model.blocks[0].ffn.key = torch.nn.Sequential(model.blocks[0].ffn.key)
    with pytest.raises(ValueError, match="blocks.0.ffn.key.0.weight has no published initial value"):
        model.reset_parameters()


def test_optimiser_groups(model):
    names = {weight: name.split(".", 2)[-1] for name, weight in model.named_parameters()}
    rest, decayed, doubled = groups = model.parameter_groups(1e-3, 0.2)
    assert [(each["lr"], each["weight_decay"]) for each in groups] == [(1e-3, 0), (1e-3, 0.2), (2e-3, 0)]
    assert sum(len(each["params"]) for each in groups) == len(names)
    assert {names[each] for each in doubled["params"]} == {"att.w0"}
    assert len(decayed["params"]) == 2 + 6 * 2
    assert {"att.w1", "att.r_k", "att.ln_x.weight", "ln1.weight"} <= {names[each] for each in rest["params"]}


def test_generating_takes_any_form_of_prompt_and_follows_its_generator(model):
    model.kernels = False
    prompts = [1, 2, 3], b"\1\2\3", torch.tensor([1, 2, 3], dtype=torch.int32), [[1, 2, 3]]
    texts = [model.generate(each, 20, generator=torch.Generator(lab.DEVICE).manual_seed(1)) for each in prompts]
    assert [each.shape for each in texts] == [(23,), (23,), (23,), (1, 23)]
    assert all(each.flatten().equal(texts[0]) for each in texts)
    assert not model.generate([1, 2, 3], 20).equal(texts[0])
    assert model.generate([1, 2, 3], 0).tolist() == [1, 2, 3]


def test_a_stream_leaves_autograd_on(model):
    model.kernels = False
    assert [torch.is_grad_enabled() for _ in model.stream([1], 2)] == [True, True]


def test_a_stream_outlives_its_prompt_and_its_mode_and_can_start_from_a_state(model):
    model.kernels, prompt = False, lab.labels(50, 9)
    expected, state = model.generate(prompt, 9, temperature=0)[9:], model(prompt[None, :5])[1]
    with torch.inference_mode():
        steps = model.stream(prompt[5:], 9, temperature=0, state=state)
        prompt.zero_()
        first = next(steps)
    assert torch.cat([first, *steps]).equal(expected)


TOKENS = lab.labels(50, 2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: RWKV7(50, 100, 2), "width is 100; expected a multiple of head_size, which is 64"),
        (lambda model: RWKV7(50, 64, 0), "layers is 0"),
        (lambda model: RWKV7(50, 64, 1, kernels="no"), "kernels is 'no'"),
        (lambda model: RWKV7(50, 64, 1, inner_widths=[1, 2]), "expected five sizes"),
        (lambda model: model(TOKENS[0]), r"tokens has shape \[3\]; expected \[B, T\]"),
        (lambda model: model(TOKENS.float()), "tokens has dtype torch.float32"),
        (lambda model: model.cpu()(torch.tensor([[50]])), "tokens holds 50; expected tokens from 0 to 49"),
        (lambda model: model(TOKENS, None, lab.bounds_of([3])), "tokens has a batch of 2; expected 1"),
        (lambda model: model(TOKENS, lab.bounds_of([3])), "state is of type Tensor"),
        (lambda model: model(TOKENS, model(TOKENS[:1, :0])[1]), r"state\[0\]\[0\] has shape \[1, 16\]"),
        (lambda model: model(TOKENS, model(TOKENS[:, :0])[1][:1]), "for each of 2 layers"),
        (lambda model: model.loss(TOKENS[:, :0], TOKENS), r"targets has shape \[2, 3\]; expected \[2, 0\]"),
        (lambda model: model.loss(TOKENS, None), "targets is of type NoneType"),
        (lambda model: model.cpu().loss(torch.tensor([[0]]), torch.tensor([[50]])), "targets holds 50"),
        (lambda model: model.parameter_groups("1e-3"), "lr is of type str"),
        (lambda model: model.stream([1], 1, generator=3), "generator is of type int"),
        (lambda model: model.generate("text", 1), "prompt is of type str"),
        (lambda model: model.generate([], 1), "expected at least one token"),
        (lambda model: model.generate([[1], [1, 2]], 1), "equally long lists"),
        (lambda model: model.stream([-1], 1), "prompt holds -1"),
        (lambda model: model.stream([1], -1), "max_new_tokens is -1"),
        (lambda model: model.stream([1], 1, temperature=math.nan), "temperature is nan"),
        (lambda model: model.stream([1], 1, top_p=1.5), "top_p is 1.5"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)
