"""A kernel reads the fields of a `NamedTuple` by name, whether it is interpreted or compiled."""

import re
from typing import NamedTuple

import pytest
import torch
import triton.language as tl

from fla_book.lab.offline import compile_for
from fla_book.runtime import jit, recorded_launches
from fla_book.runtime.ahead import rehearse
from fla_book.runtime.interpreter import interpret


class Inputs(NamedTuple):
    g: torch.Tensor | None
    q: torch.Tensor
    scale: float


class Step(NamedTuple):
    inputs: Inputs
    output: torch.Tensor


@jit
def load_query(inputs, i):
    q = tl.load(inputs.q + i) * inputs.scale
    if inputs.g is not None:
        q += tl.load(inputs.g + i)
    return q


@jit
def query_kernel(step, HAS_GATE: tl.constexpr):
    tl.static_assert((step.inputs.g is None) != HAS_GATE)
    i = tl.arange(0, 4)
    tl.store(step.output + i, load_query(step.inputs, i))


def make_step(has_gate, device):
    q = torch.arange(4.0, device=device)
    g = torch.full_like(q, 10) if has_gate else None
    return Step(Inputs(g, q, 2.0), torch.zeros_like(q))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("has_gate", "expected"), [(False, [0, 2, 4, 6]), (True, [10, 12, 14, 16])])
def test_fields_are_read_by_name(has_gate, expected, device):
    step = make_step(has_gate, device)
    query_kernel[(1,)](step, has_gate)
    assert step.output.tolist() == expected


@pytest.mark.gpu
def test_fields_keep_their_names_when_gpu_tensors_are_interpreted():
    step = make_step(False, "cuda")
    interpret(query_kernel, (1,), {"step": step, "HAS_GATE": False})
    assert step.output.tolist() == [0, 2, 4, 6]


def test_tuples_with_no_tensor_name_no_device():
    with pytest.raises(TypeError, match="query_kernel got no tensor"):
        query_kernel[(1,)](Step(Inputs(None, None, 2.0), ()), False)


def test_a_rehearsed_launch_keeps_the_names_and_holds_no_memory():
    def launch(scale, q):
        query_kernel[(1,)](step=Step(Inputs(None, q, scale), torch.empty_like(q)), HAS_GATE=False)

    (rehearsed,) = rehearse(launch, 2.0, torch.ones(4))
    inputs = rehearsed.kwargs["step"].inputs
    assert (inputs.g, inputs.q.is_meta, inputs.scale) == (None, True, 2.0)


@pytest.mark.offline
@pytest.mark.parametrize(("has_gate", "loads"), [(False, 1), (True, 2)])
def test_a_field_that_is_none_is_compiled_away(has_gate, loads):
    with recorded_launches() as launches:
        query_kernel[(1,)](make_step(has_gate, "meta"), has_gate)
    triton_ir = compile_for(launches[0], "sm90").asm["ttir"]
    assert len(re.findall(r"\btt\.load\b", triton_ir)) == loads
    assert "scf.if" not in triton_ir
