# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Checkpoints, and tuned states
#
# **Needs:** [Generating](04_generating.py).
#
# Most people do not train a model. They download one, as a checkpoint: a file that maps each weight's name to its
# tensor. It has nothing to do with activation checkpointing. RWKV-7's checkpoints come in two *layouts*, or ways to
# name and shape the weights: the official one, and fla's. A third kind of file holds only a state to start from. In
# this chapter we open all three, and finish the class `RWKV7`.
#
# There is no kernel here, but there is a risk that kernels do not have. A file that is misread can still have the right
# shapes, and then the model writes a little worse, with no error. The picture shows the steps from a file to a model.

# %%
import contextlib
import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.language_model import in_flas_layout, random_model
from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.rwkv7.block import State, usual_inner_widths
from fla_book.ops.rwkv7.generating import GeneratingModel
from fla_book.runtime import (
    FLOATS,
    INDICES,
    StrPath,
    accumulator_dtype,
    matmul_dtype,
    require_choice,
    require_cu_seqlens,
    require_flag,
    require_tensor,
)
from fla_book.runtime.checkpoint_files import read_checkpoint, read_config, write_checkpoint
from fla_book.runtime.drafts import as_path
from fla_book.runtime.weights import is_sharded, without_wrappers

# %% tags=["figure"]
lab.draw_flow(
    "Any file is read into named tensors, which are given the official names and held against an empty model",
    [
        [lab.Step("a .pth file", 0, 3.8), lab.Step("safetensors", 4.1, 7.9), lab.Step("a folder of shards", 8.2, 12)],
        [lab.Step("find the weights, and drop their prefix", 0, 12, 0, {2: "", 6: "", 10: ""})],
        [lab.Step("translate fla's layout", 6.3, 12, 1, {9: "fla's names"})],
        [lab.Step("read the sizes, and fit an empty model", 0, 12, 2, {3: "official names", 9: ""})],
    ],
)

# %% [markdown]
# ## The files
#
# RWKV's authors publish `.pth` files, which `torch.save` writes. Such a file can hold code that runs when it is opened,
# so it must be read with `weights_only=True`, which allows only data. The Hugging Face hub prefers *safetensors*: a
# JSON header with each tensor's name, dtype and shape, and then their bytes. A model there is a folder, with its
# settings in `config.json`. A large one is cut into *shards*, and an index says which weight is in which.
#
# The runtime's `read_checkpoint` reads all of these, and names what is wrong with a damaged one. Writing has a danger
# too, as a save that is cut short would destroy the last good checkpoint. So `write_checkpoint` writes a draft beside
# it, and renames that only when it is complete.
#
# ## fla's layout
#
# Our weights have the official names, so to save is to write out `state_dict()`. The models on the hub are mostly those
# of fla's `RWKV7ForCausalLM`, which has its own. Each of its [low-rank maps](01_block.py#Time-mixing) is a pair of
# `nn.Linear`s. So it holds `w1` and `w2` transposed, and the row `w0` as the second one's bias. Its earlier versions
# stacked the six mixes in one weight, `x_x`.


# %% tags=["ops"] module="rwkv7.flas_layout"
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


# %% [markdown]
# Names are not all. Some of fla's settings change the arithmetic and leave no trace in the weights, so we read them
# from `config.json`, and refuse a model that is not RWKV-7 as published.
#
# One difference has no setting. The [group norm](../5_layers_and_losses/13_gated_group_norm.py) has
# $\varepsilon = 64 \cdot 10^{-5}$ in the official model, and $K \cdot 10^{-5}$ in fla's, for heads of size $K$. They
# agree for the usual heads of 64. For others, take a head's output $o$, with the mean $\mu$ and the variance
# $\sigma^2$. Its norm stays the same if we multiply $o$ by any positive $c$, and $\varepsilon$ by $c^2$:
#
# $$
# \frac{o - \mu}{\sqrt{\sigma^2 + \varepsilon}} = \frac{c\,o - c\,\mu}{\sqrt{c^2 \sigma^2 + c^2 \varepsilon}} .
# $$
#
# With $c = \sqrt{64 / K}$, that turns fla's $\varepsilon$ into the official one. Now $o$ is linear in $r$, so we
# multiply the map that makes $r$, `receptance`, by $c$. The only other use of $r$ is in a product with `r_k`, which we
# divide by $c$. The result is an official model with fla's logits, and it stays so when it is saved.


# %% tags=["ops"] module="rwkv7.flas_layout"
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


# %% [markdown]
# ## A tuned state
#
# A model usually starts each text with $S = 0$. *State tuning* learns a better start, and leaves every weight as it is.
# The result acts like a prompt that costs no tokens. It has only $H K^2$ numbers for each layer, so one model can serve
# many tasks, with a small file for each. The two caches still start at zero.
#
# The file has an entry `blocks.0.att.time_state`, and so on for each layer, and some people merge those into a
# checkpoint. Each is `[H, V, K]`, where $V$ is again the size of a value, so it is the transpose of our $S$. Since
# $V = K$, the wrong way round would fit just as well. So we took the orientation from the programs that write these
# files, which are under [Sources](#Sources). Our model stacks all the layers' entries in one weight, `time_state`, each
# as it lies in the file. `state_from` transposes them, and gives every sequence the same start.


# %% tags=["ops"] module="rwkv7.checkpoints"
TIME_STATE = "blocks.{}.att.time_state"


def with_stacked_time_state(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    others = {name: each for name, each in weights.items() if not name.endswith(".time_state")}
    layers: list[Tensor] = []
    for name in map(TIME_STATE.format, range(len(weights) - len(others))):
        if name not in weights:
            raise ValueError(f"it lacks {name}")
        layers.append(weights[name])
        if layers[-1].ndim != 3 or layers[-1].shape != layers[0].shape:
            raise ValueError(f"{name} has shape {list(layers[-1].shape)}; expected [H, V, K], alike in every layer")
    return others | {"time_state": torch.stack(layers)} if layers else others


def with_time_state_by_layer(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    others = {name: each for name, each in weights.items() if name != "time_state"}
    return others | {TIME_STATE.format(layer): each.clone() for layer, each in enumerate(weights.get("time_state", ()))}


def state_from(time_state: Tensor, N: int) -> State:
    """The state from which N sequences start. Its gradient flows back to `time_state`, summed over them."""
    _, H, V, K = time_state.shape
    cache = time_state.new_zeros(N, H * K, dtype=matmul_dtype(time_state))
    return [(cache, S.mT.expand(N, H, K, V), cache) for S in time_state.to(accumulator_dtype(time_state.dtype))]


# %% [markdown]
# ## Finding the model
#
# Files in the wild differ a little. A trainer such as Lightning keeps the weights in one entry, beside its own state.
# A module that held the model leaves a prefix on every name, as in `model.emb.weight`, so we see what stands before the
# embedding's name, and take that off them all. And a row may be `[D]` in place of `[1, 1, D]`.


# %% fold="Finding the weights in a file" tags=["ops"] module="rwkv7.checkpoints"
TRAINERS_ENTRIES = "state_dict", "model_state_dict", "model", "module"


def entry_of_weights(contents: Any) -> Mapping[Any, Any]:
    if not isinstance(contents, Mapping):
        raise ValueError(f"it holds a {type(contents).__name__}; expected a dictionary of weights")
    if {"text_sha256", "optimiser"} <= contents.keys():
        raise ValueError("it is a run's training.pt, which is for resuming; expected the model.pth beside it")
    entries = [contents[name] for name in TRAINERS_ENTRIES if isinstance(contents.get(name), Mapping)]
    return entries[0] if entries else contents


def without_prefix(weights: dict[str, Tensor], landmark: str) -> dict[str, Tensor]:
    """The prefix is whatever stands before the name `landmark`."""
    prefixes = sorted(name.removesuffix(landmark) for name in weights if f".{name}".endswith(f".{landmark}"))
    if len(prefixes) > 1:
        raise ValueError(f"it has both {prefixes[0]}{landmark} and {prefixes[1]}{landmark}; expected one model")
    prefix = prefixes[0] if prefixes else ""
    if strays := [name for name in weights if not name.startswith(prefix)]:
        raise ValueError(f"it has {strays[0]}, which is outside the model {prefix.rstrip('.')!r}")
    return {name.removeprefix(prefix): each for name, each in weights.items()}


def named_tensors(contents: Any) -> dict[str, Tensor]:
    entries = entry_of_weights(contents)
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"its entry {name!r} is of type {type(value).__name__}; expected only weights")
        if value.dtype not in FLOATS or value.layout != torch.strided or value.is_meta:
            raise ValueError(f"{name} is a {value.dtype} tensor, or has no plain data; expected dense floating weights")
    weights = {without_wrappers(str(name)): entries[name] for name in entries}
    if len(weights) < len(entries):
        raise ValueError("it has some weights twice, with and without a wrapper's prefix")
    return weights


def official_weights(contents: Any, path: StrPath) -> dict[str, Tensor]:
    weights = named_tensors(contents)
    if weights and all(name.endswith(".time_state") for name in weights):
        raise ValueError("it holds only a tuned state, which goes with the checkpoint that it was tuned for")
    if any(name.endswith(FLAS_EMBEDDING) for name in weights):
        weights = from_flas_layout(without_prefix(weights, FLAS_EMBEDDING), read_config(path))
    return with_stacked_time_state(without_prefix(weights, "emb.weight"))


def read_time_state(path: StrPath) -> Tensor:
    contents = read_checkpoint(path)
    try:
        weights = with_stacked_time_state(without_prefix(named_tensors(contents), TIME_STATE.format(0)))
        if "time_state" not in weights:
            raise ValueError(f"it has no {TIME_STATE.format(0)}")
        if others := weights.keys() - {"time_state"}:
            raise ValueError(f"it also has {min(others)}. If it is a whole model, open it as a checkpoint")
    except ValueError as error:
        raise ValueError(f"{path} is not a tuned state: {error}") from error
    return weights["time_state"]


def require_only_a_state(path: StrPath) -> None:
    """Before writing a state there. An empty file has nothing to lose."""
    file = as_path(path)
    if file.is_file() and file.stat().st_size:
        try:
            read_time_state(file)
        except ValueError as error:
            remedy = "If it holds a model, which the state would replace, use save. Otherwise choose another name"
            raise ValueError(f"{path} is not a tuned state. {remedy}") from error


# %% [markdown]
# The official trainer gives the first layer the weights of a value residual too: `v0`, `v1` and `v2`. They are never
# used, and many files lack them, but that trainer refuses a file without them. So we drop them when we load, and add
# them, as zeros, when we save. `sizes_of` reads the model's sizes off the shapes of its weights.


# %% fold="The unused weights, and the sizes" tags=["ops"] module="rwkv7.checkpoints"
def without_unused(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in weights.items() if not re.fullmatch(r"blocks\.0\.att\.v[012]", name)}


def with_unused(weights: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """A model's `state_dict()` as a `.pth` file holds it. `rank` is its `inner_widths.v`."""
    like = weights["blocks.0.att.w0"]
    D = like.shape[-1]
    shapes = {"v0": (1, 1, D), "v1": (D, rank), "v2": (rank, D)}
    return {**weights, **{f"blocks.0.att.{name}": like.new_zeros(shape) for name, shape in shapes.items()}}


def sizes_of(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    def shape(name: str) -> torch.Size:
        if name not in weights:
            raise ValueError(f"it has no {name}")
        if weights[name].ndim != 2:
            raise ValueError(f"{name} has shape {list(weights[name].shape)}; expected a matrix")
        return weights[name].shape

    if any("time_decay" in name for name in weights):
        raise ValueError("it has time_decay weights, so it is for an earlier version of RWKV")
    (V, D), (_, K) = shape("emb.weight"), shape("blocks.0.att.r_k")
    layers = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    w, a, g = (shape(f"blocks.0.att.{name}1")[1] for name in "wag")
    if layers > 1:
        v = shape("blocks.1.att.v1")[1]
    else:
        v = shape("blocks.0.att.v1")[1] if "blocks.0.att.v1" in weights else usual_inner_widths(D).v
    inner = w, a, v, g, shape("blocks.0.ffn.key.weight")[0]
    return {"vocab_size": V, "width": D, "layers": layers, "head_size": K, "inner_widths": inner}


# %% [markdown]
# With the sizes we build an empty model on the `meta` device, where tensors have shapes but no memory. It tells us
# exactly what the file should hold. Anything else is refused, since a weight that we quietly ignored would belong to
# some other architecture. We ask the same before saving, so that we never write a file that we could not open.


# %% fold="Holding the weights against an empty model" tags=["ops"] module="rwkv7.checkpoints"
def fitted(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shapes = {name: each.shape for name, each in expected.items()}
    for fault, names in [("lacks", shapes.keys() - weights), ("has the unknown", weights.keys() - shapes)]:
        if names:
            raise ValueError(f"it {fault} {min(names)}" + (f", and {len(names) - 1} more" if len(names) > 1 else ""))
    for name, shape in shapes.items():
        if weights[name].shape not in (shape, shape[2:] or shape):
            raise ValueError(f"{name} has shape {list(weights[name].shape)}; expected {list(shape)}")
    return {name: weights[name].reshape(shape) for name, shape in shapes.items()}


def model_and_weights(kind: Any, weights: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    with torch.device("meta"):
        empty = kind(**sizes_of(weights))
        if "time_state" in weights:
            empty.add_time_state()
    return empty, fitted(without_unused(weights), empty.state_dict())


# %% [markdown]
# ## The finished class
#
# A model may be [sharded among ranks](05_training.py#Several-GPUs), which has nothing to do with a file's shards. To
# save it, all the ranks help to put each weight together, and one of them writes.


# %% tags=["ops"] module="rwkv7.checkpoints"
def made_whole(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        without_wrappers(name): (each.full_tensor() if is_sharded(each) else each).detach().cpu()
        for name, each in weights.items()
    }


def is_the_writer(model: nn.Module) -> bool:
    return not any(map(is_sharded, model.state_dict().values())) or torch.distributed.get_rank() == 0


# %% [markdown]
# `RWKV7` adds `save` and `load` to [the model that writes](04_generating.py#A-model-that-writes), and their like for a
# tuned state. If it has a `time_state`, it starts from that whenever it is given no state. Every call goes through
# `features`, so that is the one place to say so.


# %% tags=["api"] module="rwkv7.model"
class RWKV7(GeneratingModel):
    """The RWKV-7 language model, with its published initial weights.

    On a GPU, run it in bfloat16 or under bfloat16 autocast. The chunked kernel is several times slower in other dtypes.

    Any submodule may be hooked, patched, wrapped or replaced. It is then called, where a plain one would be fused, and
    `generate` uses no CUDA graph.

    Args:
        vocab_size (int): How many different tokens there are.
        width (int): A token's features: a multiple of `head_size`, and at most 16,384.
        layers (int): The number of blocks.
        head_size (int): At most 256. The kernels are fastest at 64.
        kernels (bool): False uses plain PyTorch, which on a CPU is far faster. The attribute can be set at any time.
        checkpointing (bool): Run each block again in the backward pass, to save memory. It can be set at any time too.
        inner_widths (Sequence[int]): The ranks of the decay, the rate, the value residual and the gate, and the width
            inside channel mixing. By default they follow from `width`.

    Attributes:
        time_state (Parameter | None): A tuned state, `[layers, H, V, K]`, from which every sequence starts unless a
            call is given a `state`. Set it to None to start from zeros again.
    """

    time_state: nn.Parameter | None

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        head_size: int = 64,
        *,
        kernels: bool = True,
        checkpointing: bool = False,
        inner_widths: Sequence[int] | None = None,
    ) -> None:
        sizes = vocab_size, width, layers, head_size
        super().__init__(*sizes, kernels=kernels, checkpointing=checkpointing, inner_widths=inner_widths)
        self.register_parameter("time_state", None)

    def reset_parameters(self) -> None:
        """Give every weight its published initial value. Under `fully_shard`, every rank must call this."""
        super().reset_parameters()
        if (time_state := getattr(self, "time_state", None)) is not None:  # it is not there yet during `__init__`
            nn.init.zeros_(time_state)

    def features(
        self, tokens: Tensor, state: State | None = None, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """As `forward`, but stopping before the head, with `[B, T, width]` features in place of the logits."""
        if state is None and self.time_state is not None:
            require_tensor("tokens", tokens, "B T", dtypes=INDICES)
            if cu_seqlens is not None:
                require_cu_seqlens(cu_seqlens)
            state = state_from(self.time_state, count_sequences(tokens, cu_seqlens))
        return super().features(tokens, state, cu_seqlens)

    def add_time_state(self) -> nn.Parameter:
        """Returns `time_state`, which is made of zeros if there was none. Call this before wrapping or sharding.

        To train it alone, freeze the rest: `model.requires_grad_(False).add_time_state().requires_grad_()`.
        """
        if self.time_state is None:
            like, K = next(self.parameters()), self.head_size
            self.time_state = nn.Parameter(like.new_zeros(self.layers, self.width // K, K, K), like.requires_grad)
        return self.time_state

    def load_time_state(self, path: StrPath) -> None:
        """Set `time_state` from a `.pth` or safetensors file with RWKV-PEFT's `blocks.0.att.time_state` and so on.

        Raises:
            ValueError: If the file holds anything else, or is for a model of other sizes. Nothing is changed then.
        """
        found, K = read_time_state(path), self.head_size
        if list(found.shape) != (expected := [self.layers, self.width // K, K, K]):
            raise ValueError(f"{path} is for another model: [layers, H, V, K] is {list(found.shape)}, not {expected}")
        with torch.no_grad():
            self.add_time_state().copy_(found)

    def save_time_state(self, path: StrPath) -> None:
        """Write `time_state` alone, in RWKV-PEFT's layout, as `save` writes. It replaces only another state."""
        if self.time_state is None:
            raise ValueError("the model has no time_state; call add_time_state or load_time_state first")
        require_only_a_state(path)
        whole = made_whole({"time_state": self.time_state})
        if is_the_writer(self):
            write_checkpoint(with_time_state_by_layer(whole), path)

    def save(self, path: StrPath) -> None:
        """Write the official layout, in the weights' own dtype. A failure leaves the old file whole.

        The format is that of a `.pth` file, unless the name ends in `.safetensors`. It includes `time_state`, if there
        is one. Under `fully_shard`, every rank must call this, and rank 0 writes.

        Raises:
            ValueError: If `load` would refuse the weights, as after pruning or adding some. Nothing is written then.
        """
        whole = made_whole(self.state_dict())
        try:
            model_and_weights(type(self), named_tensors(whole))
        except ValueError as error:
            raise ValueError(f"the model no longer has the official layout: {error}") from error
        if is_the_writer(self):
            write_checkpoint(with_time_state_by_layer(with_unused(whole, self.inner_widths.v)), path)

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        kernels: bool = True,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Open a checkpoint in the official layout or in fla's, taking every size from it.

        The weights may have a prefix, and be in a trainer's `state_dict`, `model_state_dict`, `model` or `module`.

        Args:
            path: A `.pth` or safetensors file, or a model's folder from the Hugging Face hub, which may be in shards.
            dtype: None means float32, or float64 for a file that has it. So no digit is lost.

        Raises:
            ValueError: If the file is damaged, or holds something else. The message says what is wrong.
        """
        require_flag("kernels", kernels)
        require_choice("dtype", dtype, (None, *FLOATS))
        contents = read_checkpoint(path)
        try:
            model, weights = model_and_weights(cls, official_weights(contents, path))
        except ValueError as error:
            raise ValueError(f"{path} is not an RWKV-7 checkpoint: {error}") from error
        model.kernels = kernels
        dtype = dtype or accumulator_dtype(*(each.dtype for each in weights.values()))
        copies = {
            name: torch.empty(each.shape, dtype=dtype, device=device).copy_(each.detach())
            for name, each in weights.items()
        }
        model.load_state_dict(copies, assign=True)
        return model


# %% [markdown]
# ## Checks
#
# A model that is saved and loaded must have the same weights, to the bit, and so must its tuned state.


# %% tags=["checks"] module="rwkv7.model"
@lab.check(lab.case(layers=1, dtype=FP32, is_tuned=False), lab.case(layers=3, dtype=BF16, is_tuned=True))
def checkpoints_keep_every_bit(layers: int, dtype: torch.dtype, is_tuned: bool) -> None:
    model = random_model(layers=layers, dtype=dtype, kind=RWKV7)
    if is_tuned:
        nn.init.normal_(model.add_time_state())
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.pth"))
        loaded = RWKV7.load(Path(folder, "model.pth"), device=lab.DEVICE).state_dict()
    for name, weight in model.state_dict().items():
        lab.assert_close(loaded[name], weight.float(), tolerance=0, name=name)


# %% [markdown]
# To time fla's model, we [gave it our weights](02_language_model.py#Performance) under its names. We save those as a
# folder from the hub would hold them, and open it. That must give the logits of our model with fla's $\varepsilon$.


# %% tags=["checks"] module="rwkv7.model"
@lab.check(lab.case(K=64), lab.case(K=8))
def flas_layout_gives_flas_logits(K: int, flas_epsilon: float | None = None) -> None:
    model, tokens = random_model(D=64, K=K, kind=RWKV7), lab.labels(50, 2, 9)
    model.kernels = False
    for block in model.blocks:
        block.att.ln_x.eps = flas_epsilon or K * 1e-5
    with tempfile.TemporaryDirectory() as folder:
        torch.save(in_flas_layout(model.state_dict()), Path(folder, "pytorch_model.bin"))
        loaded = RWKV7.load(folder, kernels=False, device=lab.DEVICE)
    lab.assert_close(loaded(tokens)[0], model(tokens)[0])


# %% [markdown]
# With a tuned state, each packed sequence must start from it, and its gradient must be the sum of theirs. The reference
# runs the sequences one at a time, and hands each its state.


# %% tags=["checks"] module="rwkv7.model"
@lab.check(lab.case(lengths=[4, 0, 2]))
def every_sequence_starts_from_the_tuned_state(lengths: list[int]) -> None:
    model, tokens = random_model(D=16, kind=RWKV7).requires_grad_(False), lab.labels(50, 1, sum(lengths))
    time_state = nn.init.normal_(model.add_time_state().requires_grad_(), std=0.1)
    packed = model(tokens, None, lab.bounds_of(lengths))[0]
    model.kernels, cache = False, time_state.new_zeros(1, 16)
    start = [(cache, S.mT[None], cache) for S in time_state]
    apart = torch.cat([model(each, start)[0] for each in tokens.split(lengths, dim=1)], dim=1)
    lab.assert_close(packed, apart, tolerance=8 * lab.TOLERANCES[FP32])
    ours, expected = (torch.autograd.grad(each.square().sum(), time_state)[0] for each in (packed, apart))
    lab.assert_close(ours, expected, tolerance=16 * lab.TOLERANCES[FP32], name="gradient")


# %%
lab.run(checkpoints_keep_every_bit, flas_layout_gives_flas_logits, every_sequence_starts_from_the_tuned_state)

# %% [markdown]
# Does $\varepsilon$ really matter? With small heads, the same weights under the two values give other logits.

# %%
with lab.rejected():
    flas_layout_gives_flas_logits.function(K=8, flas_epsilon=64e-5)

# %% [markdown]
# Here is what becomes of a download that stopped halfway.

# %%
with tempfile.TemporaryDirectory() as folder, lab.rejected(ValueError), contextlib.chdir(folder):
    RWKV7(50, 32, 2, 16).save("model.pth")
    Path("model.pth").write_bytes(Path("model.pth").read_bytes()[:20_000])
    RWKV7.load("model.pth")

# %% [markdown]
# So far we have only compared our own code with our own code. A checkpoint lets us ask someone else. The test
# `tests/model/test_checkpoints.py` saves a model with noise in every weight, and opens the file with `rwkv`, the
# package of RWKV's author, which needs `RWKV_V7_ON=1` set. It gives the same logits as our kernels, to the accuracy of
# `float32`, and does so from a tuned state too. That is the proof that all these chapters add up to RWKV-7.
#
# ## Takeaways
#
# - Take a checkpoint's sizes from its shapes, and refuse what does not fit. Never write over the only good copy.
# - Shapes cannot show a square matrix that is transposed, or another $\varepsilon$. Compare logits.
# - Agreement with your own reference shows that the kernels are right. Only someone else's program shows that the model
#   is.
#
# ## Exercises
#
# **1.** How large is a tuned state for a model of 12 layers, a width of 768 and heads of 64? Compare it with the model,
# whose vocabulary has 65,536 tokens.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It has 12 × 12 × 64² numbers, which is 590,000, or 2.4 MB in `float32`. The model has 191 million, over 300 times as
# many.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
with torch.device("meta"):
    model = RWKV7(65536, 768, 12)
assert 320 < sum(each.numel() for each in model.parameters()) / model.add_time_state().numel() < 330

# %% [markdown]
# **2.** Read a prompt, and keep each layer's $S$ as the tuned state. Does the model now write as if it had been given
# that prompt?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Not quite. The prompt also leaves its last token in the two caches, and a tuned state has no place for those. With the
# prompt's caches set to zero, the two agree.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
model, prompt, text = random_model(kind=RWKV7).requires_grad_(False), lab.labels(50, 1, 20), lab.labels(50, 1, 5)
model.kernels = False
state = model(prompt)[1]
model.add_time_state().copy_(torch.cat([S.mT for _, S, _ in state]))
lab.assert_close(model(text)[0], model(text, [(0 * x, S, 0 * y) for x, S, y in state])[0])
assert not torch.allclose(model(text)[0], model(text, state)[0], atol=0.01)

# %% [markdown]
# ## Sources
#
# - The official layout is that of [RWKV-LM](https://github.com/BlinkDL/RWKV-LM), and of Bo Peng's `rwkv` package.
# - fla's is that of its [model](https://github.com/fla-org/flash-linear-attention/tree/main/fla/models/rwkv7), and of
#   its script `utils/convert_from_rwkv7.py`.
# - RWKV-LM has state tuning for RWKV-6, and [RWKV-PEFT](https://github.com/Joluck/RWKV-PEFT) for RWKV-7. In both, the
#   CUDA kernel gives row $i$ of `time_state` to feature $i$ of the value. RWKV-PEFT transposes it for fla's kernel,
#   whose state lies as ours does.
