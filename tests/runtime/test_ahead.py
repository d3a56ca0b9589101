"""Compiling ahead hides no failure, and causes none."""

from unittest import mock

import pytest
import torch

import fla_book
from fla_book.runtime import ahead, compile_ahead


@pytest.fixture(autouse=True)
def compile_together():
    """CPU tensors pass for a GPU's, and nothing is really compiled."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.cuda.device"),
        mock.patch.object(ahead, "CAN_COMPILE", True),
        mock.patch.object(ahead, "_compiled_steps", set()),
        mock.patch.object(ahead, "compile_together") as compile_together,
    ):
        yield compile_together


def train(sizes, x):
    fla_book.squared_relu(x.requires_grad_()).sum().backward()


def test_a_failed_compilation_is_raised_and_tried_again(compile_together):
    compile_together.side_effect = [OSError("No space left on device"), None]
    with pytest.raises(OSError, match="No space left"):
        compile_ahead(train, (), torch.ones(4))
    for _ in range(2):
        compile_ahead(train, (), torch.ones(4))
    assert [len(call.args[0]) for call in compile_together.call_args_list] == [2, 2]  # forward and backward


def test_a_fault_in_the_step_is_raised():
    with pytest.raises(AttributeError, match="no_such_method"):
        compile_ahead(lambda sizes, x: x.no_such_method(), (), torch.ones(4))


def test_bad_arguments_get_the_real_steps_error_and_leave_the_next_call_to_compile(compile_together):
    def step(sizes, x):
        fla_book.chunk_global_cumsum(x)

    with pytest.raises(ValueError, match="has shape") as real:
        step((), torch.ones(4))
    with pytest.raises(ValueError, match="has shape") as rehearsed:
        compile_ahead(step, (), torch.ones(4))
    assert str(rehearsed.value) == str(real.value)
    compile_ahead(step, (), torch.ones(1, 4, 2))
    compile_together.assert_called_once()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.to_sparse, torch.nested.as_nested_tensor])
def test_what_is_no_dense_tensor_is_left_for_the_real_step_to_refuse(convert, compile_together):
    compile_ahead(train, (), convert(torch.ones(2, 4)))
    compile_together.assert_not_called()


def test_anomaly_detection_puts_it_off(compile_together):
    with torch.autograd.set_detect_anomaly(True):
        compile_ahead(train, (), torch.ones(4))
    compile_together.assert_not_called()
    compile_ahead(train, (), torch.ones(4))
    compile_together.assert_called_once()
