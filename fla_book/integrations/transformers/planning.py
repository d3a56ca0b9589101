"""Deciding what to replace in a model, before any of it is changed."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel

from fla_book.integrations.transformers.account import Account
from fla_book.integrations.transformers.documents import Limits
from fla_book.integrations.transformers.forwards import (
    GatedDeltaNetForward,
    GatedNormForward,
    LayerForward,
    Mamba2NormForward,
    ModelForward,
    PromptLearningGuard,
    model_forwards,
    norm_group_size,
)
from fla_book.integrations.transformers.functions import DELTA_RULE, FUNCTIONS, KDA_RULE, MAMBA2_SCAN
from fla_book.integrations.transformers.gated_deltanet import layout_of
from fla_book.integrations.transformers.loss import why_logits_are_needed
from fla_book.integrations.transformers.patches import Patch, is_stock, own_code
from fla_book.integrations.transformers.versions import release_of
from fla_book.ops.common.arguments import WIDEST
from fla_book.ops.layers.causal_conv import WIDEST_CONV
from fla_book.ops.layers.gated_norm import ACTIVATIONS
from fla_book.runtime import LARGEST_HEAD

# Architectures go by their folders in `transformers.models`. The first three lists hold only what the tests compare.
# Any other architecture gets our functions inside its own code, and refuses packed input.
WHOLE_DELTANET = {"lara_mini", "olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "qwen4_exp", "qwen4_moe"}
MAMBA2 = {"bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h", "zamba2"}
ATTENTION_STAYS_APART = (WHOLE_DELTANET - {"qwen4_exp"}) | MAMBA2
ATTENTION_STAYS_APART |= {"lfm2", "lfm2_moe", "lfm3", "kimi_linear", "bailing_hybrid"}
ONE_ROW = {"qwen4", "qwen4_moe"}  # their attention takes packed documents only in a batch of one
# In 5.17 the first hands its layers no keywords, and the second masks its attention without the positions.
DROPPED_BOUNDS = {"Mamba2ForCausalLM", "GraniteMoeHybridModel"}

Owners = tuple[tuple[str, nn.Module], ...]


@dataclasses.dataclass
class Plan:
    patches: list[Patch] = dataclasses.field(default_factory=list)
    account: Account = dataclasses.field(default_factory=Account)

    def replace(self, part: str, name: str) -> None:
        self.account.replaced.setdefault(part, []).append(name)

    def leave(self, part: str, name: str, *, leaks: bool = False) -> None:
        self.account.left.setdefault(part, []).append(name)
        if leaks:
            self.account.leak = self.account.leak or part


def _stock_class(module: nn.Module) -> Any:
    """The class from `transformers.models` that it is or extends, if any. FSDP2, for one, makes subclasses."""
    return next((kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.models.")), None)


def _architecture(module: nn.Module) -> str:
    return _stock_class(module).__module__.split(".")[2]


def _calls(method: Any) -> list[str]:
    code = getattr(own_code(method), "__code__", None)
    return [name for name in FUNCTIONS if code and name in code.co_names]


def _looks_back(module: nn.Module) -> bool:
    """If its class's `forward` was patched, the calls cannot be read, but the convolution is still there to see."""
    if (kind := _stock_class(module)) is None:
        return False
    has_conv = any(isinstance(child, nn.Conv1d) and child.groups > 1 for child in module.children())
    knows_conv = hasattr(sys.modules[kind.__module__], "causal_conv1d_fn")
    return knows_conv and (has_conv or bool(_calls(kind.forward)))


def _key_size(layer: nn.Module) -> int:
    names = {DELTA_RULE: "head_k_dim", KDA_RULE: "head_dim", MAMBA2_SCAN: "ssm_state_size"}
    parts = {FUNCTIONS[each].part for each in _calls(type(layer).forward)}
    return max((getattr(layer, name, 0) for part, name in names.items() if part in parts), default=0)


def _obstacle(layer: nn.Module) -> str | None:
    convolutions = [each for each in layer.children() if isinstance(each, nn.Conv1d)]
    if not is_stock(layer):
        return "a layer whose forward is patched"
    if any(each.dilation != (1,) for each in convolutions):
        return "the dilated convolution"
    if any(each.kernel_size[0] > WIDEST_CONV for each in convolutions):
        return f"a layer whose convolution is wider than {WIDEST_CONV}"
    if _key_size(layer) > LARGEST_HEAD:
        return f"a layer whose keys are wider than {LARGEST_HEAD}"
    return None if _calls(type(layer).forward) else "a convolution that we do not know"


def _plan_layer(plan: Plan, name: str, layer: nn.Module) -> None:
    if obstacle := _obstacle(layer):
        plan.leave(obstacle, name, leaks=True)
        return
    parts = {FUNCTIONS[each].part: FUNCTIONS[each].ours is not None for each in _calls(type(layer).forward)}
    for part, is_ours in parts.items():
        if is_ours:
            plan.replace(part, name)
        else:
            plan.leave(part, name, leaks=True)
    layout = layout_of(layer) if DELTA_RULE in parts and _architecture(layer) in WHOLE_DELTANET else None
    if layout is not None:
        plan.patches.append(GatedDeltaNetForward(layer, layout))
        _plan_norm(plan, f"{name}.{layout.norm}", getattr(layer, layout.norm))
    elif any(parts.values()):
        plan.patches.append(LayerForward(layer))
    norm = getattr(layer, "norm", None)
    if _architecture(layer) in MAMBA2 and norm is not None and not isinstance(norm, nn.Identity):
        _plan_mamba2_norm(plan, f"{name}.norm", norm)


def _plan_mamba2_norm(plan: Plan, name: str, norm: nn.Module) -> None:
    if type(norm).__name__.endswith("RMSNormGated") and is_stock(norm) and norm_group_size(norm) <= WIDEST:
        plan.patches.append(Mamba2NormForward(norm))
        plan.replace("the gated norm", name)
    else:
        plan.leave("a gated norm that we do not know", name)


def _plan_norm(plan: Plan, name: str, norm: nn.Module) -> None:
    is_known = type(norm).__name__.endswith("RMSNormGated") and is_stock(norm) and norm.activation in ACTIVATIONS
    if is_known:
        plan.patches.append(GatedNormForward(norm))
        plan.replace("the gated norm", name)
    else:
        plan.leave("a gated norm that we do not know", name)


def _plan_loss(plan: Plan, models: dict[str, nn.Module]) -> list[str]:
    """Returns the names of the models whose loss is to be fused."""
    with_head = [name for name, each in models.items() if hasattr(each, "lm_head")]
    if not with_head:
        raise ValueError("fused_loss is True; expected a language model, with an lm_head")
    for name in with_head:
        if not is_stock(models[name]):
            raise ValueError(
                "fused_loss would skip a patch of the model's forward. Call use_kernels first, "
                "or if the patch is Liger's, apply it with fused_linear_cross_entropy=False"
            )
        if reason := why_logits_are_needed(models[name]):
            plan.leave(f"the loss, as long as {reason}", name)
        else:
            plan.replace("the loss", name)
    return with_head


def _layers(model: nn.Module, name: str = "", owners: Owners = ()) -> Iterator[tuple[str, nn.Module, Owners]]:
    """Each layer that looks back in time, with the models of transformers' that hold it, the outermost first."""
    if isinstance(model, PreTrainedModel):
        owners = (*owners, (name, model))
    elif owners and _looks_back(model):
        yield name, model, owners
    for child_name, child in model.named_children():
        yield from _layers(child, f"{name}.{child_name}".lstrip("."), owners)


def _learns_prompts(module: Any) -> bool:
    """Whether it is PEFT's wrapper, and puts virtual tokens in front of each row."""
    return hasattr(type(module), "active_peft_config") and module.active_peft_config.is_prompt_learning


def _leak_of(model: nn.Module) -> str | None:
    """What a model does around its layers that would join packed documents."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if any(kind.endswith("ForSequenceClassification") for kind in kinds):
        return "a head that gives each row one score"
    if (careless := kinds & DROPPED_BOUNDS) and release_of(transformers.__version__) < (5, 27):
        return f"{min(careless)}, which may drop the bounds before transformers 5.27"
    return None


def plan_for(model: nn.Module, fused_loss: bool) -> Plan:
    plan, layers = Plan(), list(_layers(model))
    for name, layer, _ in layers:
        _plan_layer(plan, name, layer)
    if not plan.patches:
        left = "".join(f"; it has {part}" for part in plan.account.left)
        raise ValueError(
            f"{type(model).__name__} has nothing to replace{left}. Expected a model of transformers' "
            "whose layers have a gated delta rule or a short causal convolution"
        )
    architectures = {_architecture(layer) for _, layer, _ in layers}
    if unchecked := architectures - ATTENTION_STAYS_APART:
        plan.account.leak = plan.account.leak or f"the attention of {min(unchecked)}"
    models = dict(owner for _, _, owners in layers for owner in owners)
    for each in models.values():
        plan.account.leak = plan.account.leak or _leak_of(each)
    prompt_learners = [each for each in model.modules() if _learns_prompts(each)]
    if prompt_learners:
        plan.account.leak = plan.account.leak or "PEFT's virtual tokens"
    kinds = tuple({_stock_class(layer) for _, layer, _ in layers})
    limits = Limits(plan.account.leak, needs_one_row=bool(architectures & ONE_ROW), layers=kinds)
    plan.patches += [PromptLearningGuard(each, limits) for each in prompt_learners]

    backbones = {owners[-1][0] for _, _, owners in layers}
    fused = _plan_loss(plan, models) if fused_loss else []
    for name, each in models.items():
        # A model that cannot take packed input may not hand such arguments down, so each level looks for them.
        finds_documents = name in backbones or limits.leak is not None
        if finds_documents or name in fused or model_forwards(each):
            plan.patches.append(ModelForward(each, limits, finds_documents=finds_documents, fuses_loss=name in fused))
    return plan
