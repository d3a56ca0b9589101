"""The keywords that fla's functions take and ours do not need or do not have, and the step that accepts them."""

import fnmatch
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

from fla_book.runtime.agreement import tell_other_ranks


class Row(NamedTuple):
    """Keywords, and patterns for the public names that accept them. A module's methods are named as in `M.forward`."""

    keywords: str
    operators: str
    # For an option that we lack, what to do in place of it. None means that the keywords have no effect.
    advice: str | None = None
    library: str = "fla"


CHUNKED = "chunk_*_rule chunk_*gla chunk_kda chunk_rwkv7"
RECURRENCES = f"{CHUNKED} fused_*recurrent_*"
SCANS = "chunk_*_cumsum mean_pooling"
SHIFTS = "token_shift causal_conv1d ShortConvolution.forward"
PACKED = f"{RECURRENCES} {SCANS} {SHIFTS} chunk_scaled_dot_kkt_fwd solve_tril fused_k_rwkv7"
LINEAR_LOSSES = "linear_cross_entropy FusedLinearCrossEntropyLoss.__init__"
MAMBA_SCAN = "mamba_chunk_scan_combined"

# A keyword that is a parameter of an operator stays that parameter, whatever this table says.
TABLE = (
    Row("cu_seqlens_cpu chunk_indices use_graph max_num_seqs", PACKED),
    Row("chunk_size safe_gate disable_recompute", CHUNKED),
    Row("dot_precision method", "solve_tril"),
    Row("cu_seqlens", "fused_k_rwkv7"),
    Row("backend use_fast_conv1d", "causal_conv1d ShortConvolution.__init__"),
    Row("accumulate_grad_in_fp32 l2_penalty_factor", LINEAR_LOSSES),
    Row("transpose_state_layout", RECURRENCES, "Its newer name is state_v_first"),
    Row("head_first", f"{RECURRENCES} {SCANS}", "Lay sequences out as [B, T, H, D]"),
    Row("g_gamma", "*_simple_gla", "Pass g=g_gamma.expand(B, T, H)"),
    Row("gk gv", "fused_recurrent_gated_delta_rule", "The DPLR rule has a decay for each feature of a key"),
    Row("gv", "fused_recurrent_gla", "Only the features of a key can have decays of their own"),
    Row("reverse", "fused_recurrent_*gla", "Flip each sequence first"),
    Row("out", "fused_recurrent_*gla", "Copy the result there"),
    Row("return_intermediate_states", CHUNKED, "Call it on pieces, and carry the state from each to the next"),
    Row("cp_context", f"{CHUNKED} {SHIFTS}", "Pass its group as process_group, and the whole's cu_seqlens"),
    Row("seq_idx", "causal_conv1d ShortConvolution.forward", "Pass cu_seqlens"),
    Row("output_dtype", "l2norm", "Convert x first"),
    Row("use_l2warp", LINEAR_LOSSES, "lse_square_scale also keeps the logits small"),
    Row("return_varlen_states", MAMBA_SCAN, "With cu_seqlens, return_final_states gives those states", "mamba_ssm"),
    Row("state_dtype", MAMBA_SCAN, "Convert the final states", "mamba_ssm"),
)

Function = Callable[..., Any]
Extras = Mapping[str, Row]


def extra_keywords(name: str, function: Function) -> Extras:
    """The table's keywords for this public name, less the function's own parameters, each with its row."""
    rows = [row for row in TABLE if any(fnmatch.fnmatchcase(name, each) for each in row.operators.split())]
    own = inspect.signature(function).parameters
    return {keyword: row for row in rows for keyword in row.keywords.split() if keyword not in own}


def _without(extras: Extras, args: Iterable[Any], keywords: Mapping[str, Any], name: str) -> dict[str, Any]:
    for keyword, value in keywords.items():
        row = extras.get(keyword)
        if row is not None and row.advice is not None and value is not None and value is not False:
            lack = f"{keyword} is an option of {row.library}'s that {name} lacks"
            error = ValueError(f"{lack}; expected None or False. {row.advice}")
            tell_other_ranks(error, keywords.get("process_group"), [*args, *keywords.values()])
            raise error
    return {keyword: value for keyword, value in keywords.items() if keyword not in extras}


def _accepting(extras: Extras, function: Function) -> Function:
    name, names = function.__qualname__.removesuffix(".__init__"), frozenset(extras)

    def accepting(*args: Any, **keywords: Any) -> Any:
        if keywords.get("output_final_state", False) is None:  # fla's layers pass their `use_cache`, which may be None
            keywords["output_final_state"] = False
        if not names.isdisjoint(keywords):
            keywords = _without(extras, args, keywords, name)
        return function(*args, **keywords)

    # `torch.compile` limits the compilations of each code object, so the operators must not share one.
    accepting.__code__ = accepting.__code__.replace(co_name=function.__name__, co_qualname=function.__qualname__)
    return functools.wraps(function)(accepting)


def accept_fla_keywords(namespace: MutableMapping[str, Any], public_names: Iterable[str]) -> None:
    """Make a package's exports accept the table's keywords. A reference accepts those of its operator.

    A function is replaced in `namespace` alone, so the package's own calls do not pay. A class is changed in place.
    """
    for name in public_names:
        exported = namespace[name]
        if inspect.isclass(exported):
            for method in vars(exported).keys() & {"__init__", "forward"}:
                if extras := extra_keywords(f"{name}.{method}", getattr(exported, method)):
                    setattr(exported, method, _accepting(extras, getattr(exported, method)))
            continue
        operator = name.removesuffix("_ref")
        if extras := extra_keywords(operator, namespace.get(operator, exported)):
            namespace[name] = _accepting(extras, exported)
            namespace[name].__module__ = namespace["__name__"]  # where pickle will look for it
