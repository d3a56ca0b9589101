"""A server's pool of states. The chapter on serving checks the values, and these are the other promises."""

from unittest import mock

import pytest
import torch

import fla_book
from fla_book import lab
from fla_book.checks.recurrences.linear.ssd.decoding import first_mamba_inputs, token_inputs
from fla_book.checks.scaling.serving import POOLED, assert_pool_matches, spread_out, through_copies
from fla_book.runtime import contents, recorded_launches

each_operator = pytest.mark.parametrize("name", POOLED)


def one_token(name):
    function, reference, make = POOLED[name]
    return function, reference, make(shape=(3, 1, 5) if name == "convolution" else (3, 1, 1, 4, 3))


def pooled(inputs):
    _, pool, indices = spread_out(inputs["initial_state"])
    return inputs | {"initial_state": None, "state_pool": pool, "state_indices": indices}


@each_operator
@pytest.mark.parametrize("index", [5, 2**31 - 1, -(2**31)])
def test_an_index_outside_the_pool_touches_nothing_when_unchecked(name, index):
    """As on a GPU, nothing vets the contents. The interpreter raises IndexError at any stray access."""
    with mock.patch.object(contents, "may_read", return_value=False):
        assert_pool_matches(*one_token(name), padding=index)


@each_operator
def test_padding_may_hold_nan(name):
    function, _, inputs = one_token(name)
    inputs = pooled(inputs)
    inputs["state_indices"][1] = -1
    inputs["x" if name == "convolution" else "v"][1] = torch.nan
    o, _ = function(**inputs)
    assert not o[1].any()
    assert inputs["state_pool"].isfinite().all()


@each_operator
def test_a_step_is_one_launch_on_the_pool_itself(name):
    function, _, inputs = one_token(name)
    inputs = pooled(inputs)
    version = inputs["state_pool"]._version
    with recorded_launches() as launches:
        function(**inputs)
    (launch,) = launches
    assert any(each is inputs["state_pool"] for each in launch.args)
    assert inputs["state_pool"]._version > version


@each_operator
def test_it_compiles(name):
    function, _, inputs = one_token(name)
    ours, theirs = pooled(inputs), pooled(inputs)
    theirs["state_pool"].copy_(ours["state_pool"])

    def twice(**arguments):
        return function(**arguments)[0], function(**arguments)[0]

    torch.compiler.reset()
    assert all(map(torch.equal, torch.compile(twice, fullgraph=True, backend="aot_eager")(**ours), twice(**theirs)))
    assert torch.equal(ours["state_pool"], theirs["state_pool"])


@pytest.mark.parametrize(
    "name", ["fused_recurrent_delta_rule", "fused_recurrent_rwkv7", "fused_recurrent_dplr_delta_rule"]
)
def test_the_other_recurrent_functions_take_one(name):
    _, _, rwkv7 = one_token("RWKV-7")
    tensors = {
        "fused_recurrent_delta_rule": {"q": "r", "k": "kk", "v": "v"},
        "fused_recurrent_rwkv7": {"r": "r", "w": "w", "k": "k", "v": "v", "a": "kk", "b": "a"},
        "fused_recurrent_dplr_delta_rule": {"q": "r", "gk": "w", "k": "k", "v": "v", "a": "kk", "b": "a"},
    }[name]
    inputs = {key: rwkv7[source] for key, source in tensors.items()}
    inputs |= {key: rwkv7[key] for key in ("initial_state", "output_final_state", "cu_seqlens")}
    if name == "fused_recurrent_delta_rule":
        inputs["beta"] = rwkv7["a"][..., 0]
    assert_pool_matches(getattr(fla_book, name), getattr(fla_book, f"{name}_ref"), inputs)


def test_wide_values_in_a_narrow_dtype():
    function, reference, make = POOLED["linear attention"]
    inputs = make(shape=(3, 2, 1, 4, 260))
    assert_pool_matches(function, reference, inputs | {"initial_state": inputs["initial_state"].bfloat16()})


def test_rows_beyond_32_bits():
    function, reference, inputs = one_token("Gated DeltaNet")
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device=lab.DEVICE)  # of which few pages are touched
    pool = memory.as_strided((2049, 1, 4, 3), (2**20, 12, 3, 1))
    indices = torch.tensor([2048, 0, 2047], dtype=torch.int32, device=lab.DEVICE)
    pool[indices] = inputs["initial_state"].bfloat16()
    _, expected = reference(**inputs | {"initial_state": pool[indices]})
    function(**inputs | {"initial_state": None}, state_pool=pool, state_indices=indices)
    lab.assert_close(pool[indices], expected, dtype=torch.bfloat16)


def test_the_module_takes_one_under_inference_mode():
    module, x, cache = fla_book.ShortConvolution(3, 4, device=lab.DEVICE), lab.randn(2, 1, 3), lab.randn(2, 3, 4)
    with torch.inference_mode():
        _, pool, indices = spread_out(cache)
        y, _ = module(x, state_pool=pool, state_indices=indices)
        assert all(map(torch.equal, (y, pool[indices]), module(x, cache=cache, output_final_state=True)))


@pytest.mark.parametrize("has_heads", [True, False])
def test_mambas_step(has_heads):
    inputs = token_inputs(3, 2, 3, 1, 4) if has_heads else first_mamba_inputs(3, 5, 4, torch.float32)
    memory, pool, indices = spread_out(inputs["state"])
    expected_memory, expected = memory.clone(), fla_book.selective_state_update(**inputs)
    expected_memory[indices[::2], 1], expected[1], indices[1] = inputs["state"][::2], 0, -1
    y = fla_book.selective_state_update(**inputs | {"state": pool}, state_batch_indices=indices)
    lab.assert_close(y, expected)
    lab.assert_close(memory, expected_memory)


@pytest.mark.parametrize("name", ["KDA", "convolution"])
def test_bad_arguments_are_named_and_change_nothing(name):
    function, _, inputs = one_token(name)
    inputs = {key: each.cpu() if torch.is_tensor(each) else each for key, each in pooled(inputs).items()}
    pool, indices = inputs["state_pool"], inputs["state_indices"]
    before = pool.clone()
    for mistake, message in [
        ({"state_pool": None}, "state_pool is of type NoneType"),
        ({"state_indices": None}, "state_indices is of type NoneType"),
        ({"initial_state": pool[:3]}, "initial_state is given with state_pool"),
        ({"state_pool": pool[..., :2]}, "state_pool has shape"),
        ({"state_pool": pool.mT.contiguous().mT}, "state_pool has strides"),
        ({"state_pool": pool[:1].expand_as(pool)}, "state_pool has strides"),
        ({"state_pool": pool.to("meta")}, "state_pool is on meta"),
        ({"state_indices": indices[:2]}, r"state_indices has shape \[2\]; expected \[3\]"),
        ({"state_indices": indices.float()}, "state_indices has dtype"),
        ({"state_indices": torch.tensor([0, 5, 1])}, "state_indices holds 5; expected numbers below 5"),
        ({"state_indices": torch.tensor([1, 0, 1])}, "state_indices holds 1 twice"),
        ({"state_pool": pool.detach().requires_grad_()}, "a pool of states is given with a tensor that wants a grad"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            function(**inputs | mistake)
    assert torch.equal(pool, before)


@each_operator
def test_no_gradient_is_dropped_in_silence(name):
    function, _, inputs = one_token(name)
    inputs["weight" if name == "convolution" else "k"].requires_grad_()
    with pytest.raises(ValueError, match=r"expected the call to be under torch.no_grad\(\)"):
        function(**pooled(inputs))


@pytest.mark.gpu
@each_operator
def test_a_graph_replays_with_new_indices(name):
    function, reference, inputs = one_token(name)
    inputs = pooled(inputs)
    pool, indices = inputs["state_pool"], inputs["state_indices"]
    function(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o, _ = function(**inputs)
    for new in ([0, 3, 1], [-1, 2, 0], [4, 5, -7], [2**31 - 1, -1, 3]):
        indices.copy_(torch.tensor(new))
        is_real = (indices >= 0) & (indices < len(pool))
        with_spares = torch.cat([pool, torch.zeros_like(pool[:3])])  # for the padding to overwrite
        rows = indices.where(is_real, len(pool) + torch.arange(3, device=lab.DEVICE))
        expected, _ = through_copies(reference)(**inputs | {"state_pool": with_spares, "state_indices": rows})
        expected[~is_real] = 0
        graph.replay()
        lab.assert_close(o, expected)
        lab.assert_close(pool, with_spares[:-3])
