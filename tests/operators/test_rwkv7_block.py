"""What the operators of the RWKV-7 block promise beyond the common contract."""

import contextlib
from unittest import mock

import pytest
import torch

import fla_book
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.layers.token_shift import shift_inputs
from fla_book.checks.recurrences.dplr.recurrent import rwkv7_inputs
from fla_book.checks.rwkv7.channel_mixing import layer_inputs
from fla_book.checks.rwkv7.mixing import mix_inputs
from fla_book.checks.rwkv7.output_gate import gate_inputs, key_inputs
from fla_book.lab import DEVICE, assert_close, assert_matches_reference, evaluate, evaluate_exactly, randn
from fla_book.lab.catalogue import everything
from fla_book.lab.compare import TOLERANCES
from fla_book.lab.examples import Example
from fla_book.lab.gradients import as_leaves, is_floating, outputs_of, random_upstream
from fla_book.lab.offline import ARCHITECTURES, compile_for, exceeded_limits
from fla_book.ops.rwkv7 import channel_mixing
from fla_book.runtime import contents, recorded_launches

REFERENCES = {each.name: each.reference for each in everything(Example)}
INPUTS = {
    "fused_addcmul_rwkv7": lambda: mix_inputs((2, 3, 8), FP32, FP32),
    "fused_k_rwkv7": lambda: key_inputs((2, 3, 8), FP32),
    "gate_output_correction": lambda: gate_inputs((2, 3, 2, 8, 4), FP32),
    "token_shift": lambda: shift_inputs((2, 3, 8), FP32, None) | {"output_cache": True},
    "channel_mixing_rwkv7": lambda: layer_inputs((2, 3, 8, 32), FP32),
    "fused_mul_recurrent_rwkv7": lambda: rwkv7_inputs((1, 3, 1, 8, 4)),
}


def on_meta(arguments):
    return {name: each.to("meta") if torch.is_tensor(each) else each for name, each in arguments.items()}


def backward_launches(function, arguments):
    with recorded_launches() as launches:
        evaluate(function, arguments, [torch.empty_like(each) for each in outputs_of(function(**arguments))])
    return launches


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        yield saved


def test_a_block_of_kernels_is_the_block_of_references():
    def block(operators, x, W, mixes, r_k, Wk, Wv, cu_seqlens):
        def heads(each):
            return each.unflatten(-1, (2, 4))

        mixed = operators["fused_addcmul_rwkv7"](x, operators["token_shift"](x, cu_seqlens), *mixes[:6])
        r, w, k, v, alpha, g = map(torch.matmul, mixed, W)
        kk, alpha = operators["l2norm"](heads(k)), alpha.sigmoid()
        r, k, v = map(heads, (r, operators["fused_k_rwkv7"](k, alpha, mixes[6]), v))
        o, _ = operators["fused_mul_recurrent_rwkv7"](
            r, -heads(w).sigmoid(), k, v, kk, heads(alpha), cu_seqlens=cu_seqlens
        )
        x = x + operators["gate_output_correction"](o.flatten(2), r, k, r_k, v, g)
        return x + operators["channel_mixing_rwkv7"](x, None, mixes[7], Wk, Wv, cu_seqlens=cu_seqlens)[0]

    shapes = {"x": (1, 9, 8), "W": (6, 8, 8), "mixes": (8, 8), "r_k": (2, 4), "Wk": (8, 32), "Wv": (32, 8)}
    inputs = {name: randn(*shape, dtype=torch.float64) / 2 for name, shape in shapes.items()}
    assert_matches_reference(
        lambda **arguments: block(vars(fla_book), **arguments),
        lambda **arguments: block(REFERENCES, **arguments),
        **inputs,
        cu_seqlens=torch.tensor([0, 5, 5, 9], device=DEVICE),
    )


@pytest.mark.parametrize("name", [name for name in INPUTS if name != "channel_mixing_rwkv7"])
def test_each_argument_may_have_a_dtype_of_its_own(name):
    torch.manual_seed(0)
    inputs = INPUTS[name]()
    for narrow in [key for key, each in inputs.items() if is_floating(each)]:
        mixed = inputs | {narrow: inputs[narrow].to(BF16)}
        assert_matches_reference(getattr(fla_book, name), REFERENCES[name], **mixed)


@pytest.mark.parametrize("name", INPUTS)
def test_a_tensor_one_short_on_any_axis_is_refused(name):
    inputs = INPUTS[name]()
    for key, tensor in inputs.items():
        for axis in range(tensor.ndim if torch.is_tensor(tensor) else 0):
            if (name, key, axis) != ("token_shift", "x", 1) and (name, key, axis) != ("channel_mixing_rwkv7", "x", 1):
                with pytest.raises(ValueError, match="has shape .*; expected"):
                    getattr(fla_book, name)(**inputs | {key: tensor.narrow(axis, 0, tensor.shape[axis] - 1)})


def test_keys_over_the_limit_are_refused():
    sizes, message = (257, 4), "r has heads of 257 features; expected at most 256"
    with pytest.raises(ValueError, match=message):
        fla_book.fused_mul_recurrent_rwkv7(**rwkv7_inputs((1, 1, 1, *sizes)))
    with pytest.raises(ValueError, match=message):
        fla_book.gate_output_correction(**gate_inputs((1, 1, 1, *sizes), FP32))


def test_frozen_mixes_take_a_lazily_negated_upstream_gradient():
    inputs, dy = INPUTS["fused_addcmul_rwkv7"](), randn(2, 3, 8)
    x = inputs["hidden_states"].requires_grad_()
    (dx,) = torch.autograd.grad(fla_book.fused_addcmul_rwkv7(**inputs)[0], x, torch._neg_view(dy))
    assert torch.equal(dx, -dy)


def test_every_token_of_a_long_sequence_is_mixed():
    x, one = randn(2, 65540, 1), torch.ones(1, device=DEVICE)
    for y in fla_book.fused_addcmul_rwkv7(x, x, *[one] * 6):
        assert torch.equal(y, 2 * x)


@pytest.mark.gpu
def test_every_token_of_a_long_sequence_is_gated():
    ones = {name: torch.ones_like(each) for name, each in gate_inputs((1, 65537, 2, 8, 8), FP32).items()}
    assert (fla_book.gate_output_correction(**ones) == 9).all()


@pytest.mark.gpu
@pytest.mark.parametrize("inplace", [True, False])
def test_channel_mixing_with_a_hidden_tensor_past_2_to_the_31(inplace):
    inputs, dy = layer_inputs((65, 4096, 64, 8192), BF16) | {"inplace": inplace}, randn(65, 4096, 64, dtype=BF16)
    last = inputs | {name: inputs[name][-1:] for name in ("x", "x_prev")}
    whole, alone = (
        evaluate(fla_book.channel_mixing_rwkv7, each, [upstream, upstream[:, 0]])
        for each, upstream in [(inputs, dy), (last, dy[-1:])]
    )
    for name in ("output 0", "gradient of x"):
        assert_close(whole[name][-1:], alone[name], tolerance=8e-3, name=name)


@pytest.mark.parametrize(("inplace", "wide"), [(True, 1), (False, 2)])
def test_channel_mixing_holds_the_wide_tensors_that_it_says(inplace, wide):
    with saved_tensors() as saved:
        fla_book.channel_mixing_rwkv7(**as_leaves(INPUTS["channel_mixing_rwkv7"]()), inplace=inplace)
    assert [each.shape for each in saved].count((6, 32)) == wide


@pytest.mark.parametrize(("trained", "matmuls"), [("x", 2), ("key_weight", 2), ("value_weight", 1)])
def test_channel_mixing_skips_the_matmuls_of_frozen_inputs(trained, matmuls):
    inputs = INPUTS["channel_mixing_rwkv7"]()
    inputs[trained].requires_grad_()
    y, _ = fla_book.channel_mixing_rwkv7(**inputs)
    with mock.patch.object(channel_mixing, "multiply", wraps=channel_mixing.multiply) as multiply:
        y.sum().backward()
    assert multiply.call_count == matmuls


def test_channel_mixing_keeps_small_float16_gradients_when_not_in_place():
    torch.manual_seed(0)
    inputs = layer_inputs((1, 9, 64, 64), FP16)
    inputs |= {"key_weight": inputs["key_weight"] / 1000, "value_weight": inputs["value_weight"] * 1000}
    upstream = [randn(1, 9, 64, dtype=FP16), torch.zeros_like(inputs["x_prev"])]
    wide = {name: each.double() for name, each in inputs.items()}
    exact = evaluate(fla_book.channel_mixing_rwkv7_torch, wide, [each.double() for each in upstream])["gradient of x"]
    ours = evaluate(fla_book.channel_mixing_rwkv7, inputs | {"inplace": False}, upstream)["gradient of x"]
    assert_close(ours, exact, dtype=FP16, tolerance=2e-3)


@pytest.mark.parametrize(
    ("name", "trained", "narrow"), [("fused_addcmul_rwkv7", "delta", (2, 3, 8)), ("channel_mixing_rwkv7", "x", (6, 8))]
)
def test_no_activation_is_held_for_frozen_parameters(name, trained, narrow):
    inputs = INPUTS[name]()
    inputs[trained].requires_grad_()
    with saved_tensors() as saved:
        getattr(fla_book, name)(**inputs)
    assert saved
    assert not {narrow, (2, 3, 8)} & {each.shape for each in saved}


def test_channel_mixings_cache_may_be_refilled_before_the_backward():
    inputs = INPUTS["channel_mixing_rwkv7"]()
    x_k = inputs["x_k"].requires_grad_()
    (expected,) = torch.autograd.grad(fla_book.channel_mixing_rwkv7_torch(**inputs)[0].sum(), x_k)
    y, last = fla_book.channel_mixing_rwkv7(**inputs)
    inputs["x_prev"].copy_(last.detach())
    assert_close(torch.autograd.grad(y.sum(), x_k)[0], expected)


@pytest.mark.parametrize("name", INPUTS)
def test_float16_under_bfloat16_autocast(name):
    torch.manual_seed(0)
    inputs = {key: each.half() if is_floating(each) else each for key, each in INPUTS[name]().items()}
    with torch.autocast(DEVICE.type, BF16):  # not around the references, as torch.addcmul refuses this on a GPU
        upstream = random_upstream(outputs_of(getattr(fla_book, name)(**inputs)))
        actual = evaluate(getattr(fla_book, name), inputs, upstream)
    for key, exact in evaluate_exactly(REFERENCES[name], inputs, upstream).items():
        assert_close(actual[key].double(), exact, tolerance=3 * TOLERANCES[BF16], name=key)


def test_references_return_states_of_their_own():
    _, cache = fla_book.token_shift_ref(randn(1, 500, 4), output_cache=True)
    assert cache.untyped_storage().nbytes() == cache.nbytes
    inputs = rwkv7_inputs((1, 0, 1, 4, 4))
    assert fla_book.fused_mul_recurrent_rwkv7_ref(**inputs)[1].data_ptr() != inputs["initial_state"].data_ptr()


def test_the_recurrence_holds_only_its_inputs():
    inputs = as_leaves(INPUTS["fused_mul_recurrent_rwkv7"]())
    with saved_tensors() as saved:
        fla_book.fused_mul_recurrent_rwkv7(**inputs)
    assert {each.data_ptr() for each in saved} == {each.data_ptr() for each in inputs.values() if is_floating(each)}


@pytest.mark.parametrize("T", [1000, 4096])
def test_the_recurrences_backward_takes_a_few_times_root_t_states(T):
    launch = backward_launches(fla_book.fused_mul_recurrent_rwkv7, on_meta(rwkv7_inputs((2, T, 1, 8, 8))))[-1]
    buffers = [
        dict(zip(launch.kernel.arg_names, launch.args, strict=False))[f"{name}_ptr"]
        for name in ("checkpoints", "scratch")
    ]
    assert sum(each.numel() for each in buffers) <= 2.2 * T**0.5 * (2 * 8 * 8)


@pytest.mark.parametrize("bounds", [[0, 40, 0, 40], [39, 40, 99, -5], [-9, 3, 37, 2**30]], ids=str)
def test_checkpoints_stay_in_bounds_whatever_the_bounds(bounds):
    inputs = rwkv7_inputs((1, 40, 1, 2, 2), lengths=[9, 1, 30]) | {"cu_seqlens": torch.tensor(bounds)}
    on_cpu = {name: each.cpu() if torch.is_tensor(each) else each for name, each in inputs.items()}
    with mock.patch.object(contents, "read_lengths"):
        launches = backward_launches(fla_book.fused_mul_recurrent_rwkv7, on_cpu)
    (rows,) = (each for each in launches if each.kernel.__name__ == "dplr_recurrent_bwd_rows_kernel")
    assert rows.args[rows.kernel.arg_names.index("C")] > 1


# The GPUs with the least shared memory, of each maker, stand for the others.
TARGETS = [
    pytest.param(each, marks=() if each in ("sm89", "gfx942") else pytest.mark.exhaustive) for each in ARCHITECTURES
]


@pytest.mark.offline
@pytest.mark.parametrize("architecture", TARGETS)
@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=str)
def test_the_largest_heads_compile_within_shared_memory(architecture, dtype):
    shape = 2, 9, 3, 256, 256
    launches = backward_launches(fla_book.fused_mul_recurrent_rwkv7, on_meta(rwkv7_inputs(shape, dtype)))
    for launch in launches + backward_launches(fla_book.gate_output_correction, on_meta(gate_inputs(shape, dtype))):
        assert exceeded_limits(compile_for(launch, architecture), architecture) == [], launch.kernel
