"""fla's tuning keywords have no effect, an option that we lack is refused if it is used, and other keywords raise."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from sampling import assert_same_bits, small_calls, upstream_for

import fla_book
from fla_book.checks.recurrences.linear.forward import attention_inputs
from fla_book.lab.examples import on_a_copy
from fla_book.lab.fingerprint import fingerprint
from fla_book.lab.gradients import evaluate
from fla_book.lab.inputs import bounds_of, randn
from fla_book.ops import _public
from fla_book.runtime import fla_keywords
from fla_book.runtime.fla_keywords import Row, accept_fla_keywords, extra_keywords

# The keywords of fla 0.6.2's functions that were no parameters of ours, with values that change nothing there.
TABLES = {"cu_seqlens_cpu": torch.tensor([0, 9, 9, 23]), "chunk_indices": torch.tensor([[0, 0], [2, 0]])}
GRAPH = {"chunk_indices": TABLES["chunk_indices"], "use_graph": True}
CHUNKS = {"cu_seqlens_cpu": TABLES["cu_seqlens_cpu"], "chunk_size": 32}
LAYOUT = {"transpose_state_layout": False}
DPLR = CHUNKS | {"safe_gate": True, "disable_recompute": True, "cp_context": None}
GDN = {"cp_context": None, "return_intermediate_states": False, "disable_recompute": True, "max_num_seqs": 3}
LINEAR_LOSS = {"use_l2warp": False, "l2_penalty_factor": 1e-4, "accumulate_grad_in_fp32": False}
FROM_FLA = {
    "chunk_local_cumsum": GRAPH,
    "chunk_scaled_dot_kkt_fwd": GRAPH,
    "solve_tril": GRAPH | {"dot_precision": "tf32", "method": "recursive_doubling"},
    "l2norm": {"output_dtype": None},
    "chunk_simple_gla": CHUNKS | {"g_gamma": None},
    "chunk_delta_rule": CHUNKS,
    "chunk_gated_delta_rule": CHUNKS | GRAPH | LAYOUT | GDN,
    "fused_recurrent_gated_delta_rule": LAYOUT | {"gk": None, "gv": None},
    "chunk_kda": CHUNKS | GRAPH | LAYOUT | GDN | {"safe_gate": True},
    "fused_recurrent_gla": {"gv": None, "reverse": False, "out": None},
    "chunk_dplr_delta_rule": DPLR,
    "chunk_rwkv7": DPLR,
    "token_shift": TABLES | {"cp_context": None},
    "fused_k_rwkv7": {"cu_seqlens": bounds_of([9, 0, 14]), "cu_seqlens_cpu": TABLES["cu_seqlens_cpu"]},
    "linear_cross_entropy": LINEAR_LOSS,
    # This one is mamba_ssm's.
    "mamba_chunk_scan_combined": {"return_varlen_states": False, "state_dtype": None},
}


def test_flas_keywords_change_nothing_eager_or_compiled(example):
    if example.name not in FROM_FLA:
        pytest.skip("fla has no other keywords for it")
    arguments = next(small_calls(example))
    with_flas = FROM_FLA[example.name] | arguments
    upstream = upstream_for(example, arguments)
    expected = evaluate(example.operator, arguments, upstream)
    assert_same_bits(evaluate(example.operator, with_flas, upstream), expected)
    torch.compiler.reset()
    compiled = torch.compile(lambda **each: example.operator(**each), fullgraph=True, backend="eager")
    assert_same_bits(evaluate(compiled, with_flas, upstream), expected)
    if reference := getattr(fla_book, f"{example.name}_ref", None):
        reference = on_a_copy(reference, example.updates)
        assert_same_bits(evaluate(reference, with_flas, None), evaluate(example.reference, arguments, None))


def test_a_use_cache_of_none_asks_for_no_state(example):
    if "output_final_state" not in inspect.signature(example.operator).parameters:
        pytest.skip("it has no final state")
    arguments = next(small_calls(example))
    output, state = example.operator(**arguments | {"output_final_state": None})
    assert state is None
    assert torch.equal(output, example.operator(**arguments)[0])


def test_an_option_that_we_lack_is_refused(example):
    arguments = next(small_calls(example))
    lacking = [keyword for keyword, row in extra_keywords(example.name, example.operator).items() if row.advice]
    for keyword in lacking:
        for value in (True, 1, torch.zeros(2)):
            with pytest.raises(ValueError, match=rf"^{keyword} is an option of \w+'s that {example.name} lacks"):
                example.operator(**arguments, **{keyword: value})


@pytest.mark.parametrize("name", FROM_FLA)
def test_no_option_that_changes_a_result_is_ignored(name):
    extras = extra_keywords(name, getattr(fla_book, name))
    options = {keyword for keyword, value in FROM_FLA[name].items() if value is None or value is False}
    assert all(extras[keyword].advice for keyword in (options - {"accumulate_grad_in_fp32"}) & extras.keys())


def test_every_keyword_of_the_table_is_needed():
    functions = {name: getattr(_public, name) for name in _public.__all__ if not name.endswith("_ref")}
    for name, module in list(functions.items()):
        if inspect.isclass(module):
            del functions[name]
            methods = vars(module).keys() & {"__init__", "forward"}
            functions |= {f"{name}.{method}": getattr(module, method) for method in methods}
    for row in fla_keywords.TABLE:
        with mock.patch.object(fla_keywords, "TABLE", [row]):
            needed = {keyword for name, function in functions.items() for keyword in extra_keywords(name, function)}
        assert needed == set(row.keywords.split())


def test_an_unknown_keyword_raises(example):
    with pytest.raises(TypeError, match="unexpected keyword argument 'cu_seq_lens'"):
        example.operator(**next(small_calls(example)), cu_seq_lens=None)


def test_a_keyword_of_other_operators_is_unknown():
    with pytest.raises(TypeError, match="unexpected keyword argument 'chunk_size'"):
        fla_book.chunk_global_cumsum(randn(1, 4, 1), chunk_size=2)


def test_a_parameter_stays_a_parameter():
    def rule(chunk_size=0, head_first=False):
        return chunk_size, head_first

    namespace = {"__name__": "toy", "chunk_toy_rule": rule, "chunk_toy_rule_ref": lambda **options: rule(**options)}
    accept_fla_keywords(namespace, ["chunk_toy_rule", "chunk_toy_rule_ref"])
    for name in ("chunk_toy_rule", "chunk_toy_rule_ref"):
        assert namespace[name](chunk_size=5, head_first=True, safe_gate=True) == (5, True)


def test_the_call_of_flas_rwkv7_layer():
    inputs = attention_inputs((1, 5, 1, 16, 16), torch.float32, None)
    r, k, v = (inputs[name] for name in "qkv")
    layer = {"r": r, "w": torch.full_like(r, -0.5), "k": k, "v": v, "a": -k, "b": k / 2, "scale": 1.0}
    o, _ = fla_book.chunk_rwkv7(**layer, safe_gate=True, lower_bound=-0.6065306597126334, chunk_size=64)
    assert torch.equal(o, fla_book.chunk_rwkv7(**layer, lower_bound=-0.6065306597126334)[0])


def test_a_module_accepts_them():
    loss = fla_book.FusedLinearCrossEntropyLoss(label_smoothing=0.1, **LINEAR_LOSS)
    assert pickle.loads(pickle.dumps(loss)).label_smoothing == 0.1
    with pytest.raises(ValueError, match="^use_l2warp is an option of fla's that FusedLinearCrossEntropyLoss lacks"):
        fla_book.FusedLinearCrossEntropyLoss(use_l2warp=True)


def test_the_convolutions_module_takes_a_use_cache_of_none():
    convolution, x = fla_book.ShortConvolution(3, 4), torch.randn(1, 5, 3)
    y, cache = convolution(x, output_final_state=None)
    assert cache is None
    assert torch.equal(y, convolution(x)[0])


def test_a_modules_call_accepts_them():
    class Toy(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    with mock.patch.object(fla_keywords, "TABLE", [Row("chunk_indices", "Toy.forward")]):
        accept_fla_keywords({"Toy": Toy}, ["Toy"])
    assert torch.compile(Toy(), fullgraph=True, backend="eager")(torch.ones(()), chunk_indices=3) == 2


@pytest.mark.parametrize("name", _public.__all__)
def test_an_export_passes_for_what_its_chapter_defined(name):
    exported, defined = getattr(fla_book, name), getattr(_public, name)
    assert (exported.__name__, exported.__doc__) == (name, defined.__doc__)
    assert inspect.signature(exported) == inspect.signature(defined)
    assert fingerprint(exported) == fingerprint(defined)
    for each in (exported, defined):
        assert pickle.loads(pickle.dumps(each)) is each is copy.deepcopy(each)


def test_operators_do_not_share_a_limit_on_compilations():
    x = randn(1, 4, 1)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for operator in (fla_book.chunk_local_cumsum, fla_book.mean_pooling):
            assert torch.equal(torch.compile(operator, fullgraph=True, backend="eager")(x, 2), operator(x, 2))
