# Extracted from chapters/6_models/06_checkpoints.py. Edit there, and run `fla-book extract`.
"""From the weights of fla's model to the official ones."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fla_book.runtime import accumulator_dtype

FLAS_EMBEDDING = "model.embeddings.weight"
OFFICIAL_WORDS = {
    "embeddings": "emb",
    "layers": "blocks",
    "pre_norm": "ln0",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn": "att",
    "r_proj": "receptance",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
    "g_norm": "ln_x",
    "norm": "ln_out",
    "lm_head": "head",
}
LOW_RANK_PARTS = {"2.bias": "0", "0.weight": "1", "2.weight": "2"}


def with_official_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for flas_name, weight in weights.items():
        name = ".".join(OFFICIAL_WORDS.get(word, word) for word in flas_name.removeprefix("model.").split("."))
        start, _, part = name.partition("_lora.lora.")
        if part in LOW_RANK_PARTS:
            renamed[start + LOW_RANK_PARTS[part]] = weight.T if weight.ndim == 2 else weight
        elif name.endswith(".att.x_x") and weight.shape[:-1] == (6,):
            renamed |= {name.removesuffix("x") + mix: row for mix, row in zip("rwkvag", weight, strict=True)}
        else:
            renamed[name] = weight
    return renamed


PUBLISHED_SETTINGS = {
    "model_type": "rwkv7",
    "attn": None,
    "hidden_act": "sqrelu",
    "norm_bias": True,
    "norm_eps": 1e-5,
    "norm_first": True,
}


def with_official_epsilon(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    r_k = weights.get("blocks.0.att.r_k")
    if r_k is None or r_k.ndim != 2 or r_k.shape[1] in (0, 64):  # nothing to do, or to be refused
        return weights
    c, scaled = math.sqrt(64 / r_k.shape[1]), dict(weights)
    for name, weight in weights.items():
        if name.endswith(".att.receptance.weight"):
            scaled[name] = weight.to(accumulator_dtype(weight.dtype)) * c
        elif name.endswith(".att.r_k"):
            scaled[name] = weight.to(accumulator_dtype(weight.dtype)) / c
    return scaled


def from_flas_layout(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, published in PUBLISHED_SETTINGS.items():
        if config.get(name, published) != published:
            raise ValueError(f"its config.json has {name} = {config[name]!r}; expected {published!r}")
    official = with_official_names(weights)
    if config.get("tie_word_embeddings"):  # the head is the embedding, and is saved just once
        official.setdefault("head.weight", official["emb.weight"])
    return with_official_epsilon(official)
