"""Gradients are right, repeatable, and first-order only."""

import pytest
import torch
from sampling import small_calls

from fla_book.lab.compare import assert_close
from fla_book.lab.gradients import (
    as_leaves,
    assert_gradcheck,
    evaluate,
    is_floating,
    outputs_of,
    random_upstream,
    same_draws,
)


@pytest.fixture
def calls(example):
    calls = list(small_calls(example, dtype=torch.float64))
    if not any(map(is_floating, calls[0].values())):
        pytest.skip("no floating input")
    return calls


def graph(example, arguments):
    leaves = as_leaves(arguments)
    with same_draws():
        outputs = list(filter(is_floating, outputs_of(example.operator(**leaves))))
    return outputs, list(filter(is_floating, leaves.values())), random_upstream(outputs)


@pytest.mark.of_kernels
def test_gradcheck(example, calls):
    for arguments in calls[:2]:
        assert_gradcheck(example.operator, **arguments)


@pytest.mark.of_kernels
def test_backward_may_run_twice(example, calls):
    for arguments in calls:
        outputs, inputs, upstream = graph(example, arguments)
        first, second = (torch.autograd.grad(outputs, inputs, upstream, retain_graph=True) for _ in range(2))
        assert all(map(torch.equal, first, second))


@pytest.mark.of_kernels
def test_each_gradient_alone(example, calls):
    """With every other input frozen, and with only one output used."""
    for arguments in calls[:4]:
        outputs, inputs, upstream = graph(example, arguments)
        names = [name for name, value in arguments.items() if is_floating(value)]
        for i, dy in enumerate(upstream):
            among_zeros = [dy if j == i else torch.zeros_like(each) for j, each in enumerate(upstream)]
            together = torch.autograd.grad(outputs, inputs, among_zeros, retain_graph=True)
            for name, expected in zip(names, together, strict=True):
                leaf = arguments[name].detach().requires_grad_()
                with same_draws():
                    output = list(filter(is_floating, outputs_of(example.operator(**arguments | {name: leaf}))))[i]
                alone = torch.autograd.grad(output, leaf, dy)[0] if output.requires_grad else torch.zeros_like(leaf)
                assert_close(alone, expected, name=name)


def test_second_derivative_raises(example, calls):
    outputs, inputs, _ = graph(example, calls[0])
    gradients = torch.autograd.grad(sum(each.square().sum() for each in outputs), inputs, create_graph=True)
    # The added term gives autograd another path, along which a dropped second derivative would go unnoticed.
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradients[0].sum() + inputs[0].sum()).backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_when_no_gradient_is_wanted(example, calls, mode):
    with same_draws(), mode():
        outputs = outputs_of(example.operator(**as_leaves(calls[0])))
    assert not any(each.requires_grad for each in outputs)
    assert all(map(torch.equal, outputs, evaluate(example.operator, calls[0], None).values()))


def test_torch_func(example, calls):
    for arguments in calls[:2]:
        outputs, inputs, upstream = graph(example, arguments)
        floating = {name: value for name, value in arguments.items() if is_floating(value)}

        def function(tensors, arguments=arguments):
            return list(filter(is_floating, outputs_of(example.operator(**arguments | tensors))))

        with same_draws():
            (gradients,) = torch.func.vjp(function, floating)[1](upstream)
        assert all(map(torch.equal, gradients.values(), torch.autograd.grad(outputs, inputs, upstream)))
