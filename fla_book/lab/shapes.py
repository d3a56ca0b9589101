"""The axes, sizes and dtype of each benchmark's main inputs, at its headline size. A test holds them to the workloads.

The axes have the letters of docs/notation.md. Values are as wide as keys, unless both are listed.
"""

from typing import NamedTuple


class Input(NamedTuple):
    name: str  # of the workload's argument
    dtype: str
    sizes: dict[str, int]

    @property
    def axes(self) -> str:
        return f"[{', '.join(self.sizes)}]"

    @property
    def shape(self) -> str:
        return f"{self.axes} = {list(self.sizes.values())}"


class Model(NamedTuple):
    """The arguments of `random_model`, for a workload whose inputs are only tokens."""

    V: int
    D: int
    layers: int
    K: int
    dtype: str


def _bf16(name: str, **sizes: int) -> Input:
    return Input(name, "bfloat16", sizes)


def _fp32(name: str, **sizes: int) -> Input:
    return Input(name, "float32", sizes)


HEADS_OF_128 = _bf16("k", B=8, T=4096, H=16, K=128)
HEADS_OF_64 = _bf16("k", B=8, T=4096, H=64, K=64)
TWO_LONG_HEADS = _bf16("k", B=4, T=32768, H=2, K=128)
FEATURE_DECAYS = _bf16("g", B=1, T=8192, H=32, K=128)
MAMBA2 = [_bf16("x", B=1, T=32768, H=128, P=64), _bf16("B", B=1, T=32768, G=8, N=128)]
CONVOLUTION = [_bf16("x", B=1, T=32768, D=8192), _bf16("weight", D=8192, W=4)]

# The first of each is the one whose shape the benchmark's title gives.
INPUTS: dict[str, list[Input]] = {
    "squared_relu_speed": [_bf16("x", T=32768, D=8192)],
    "unpack_speed": [_bf16("desired_shape", N=16, S=4096, D=2048), _bf16("x", T=34816, D=2048)],
    "pack_speed": [_bf16("x", N=16, S=4096, D=2048)],
    "local_cumsum_speed": [_bf16("g", B=8, T=4096, H=32, D=128)],
    "global_cumsum_long_speed": [_fp32("s", B=1, T=131072, H=4, D=64)],
    "global_cumsum_scalar_speed": [_fp32("s", B=4, T=262144, H=32)],
    "global_cumsum_wide_speed": [_fp32("s", B=8, T=4096, H=32, D=128)],
    "mean_pooling_speed": [_bf16("x", B=8, T=8192, H=32, D=128)],
    "l2norm_speed": [_bf16("x", B=8, T=4096, H=64, K=64)],
    "linear_speed": [HEADS_OF_128],
    "linear_segments_speed": [TWO_LONG_HEADS],
    "linear_backward_speed": [HEADS_OF_128],
    "gla_speed": [FEATURE_DECAYS],
    "mamba2_forward_speed": MAMBA2,
    "mamba2_speed": MAMBA2,
    "grouped_linear_speed": [_bf16("v", B=8, T=4096, H=16, V=128), _bf16("k", B=8, T=4096, G=4, K=128)],
    "mamba2_decoding_speed": [_bf16("x", B=256, H=128, P=64), _fp32("state", B=256, H=128, P=64, N=128)],
    "overlaps_speed": [_bf16("k", B=8, T=4096, H=32, K=128)],
    "inverse_speed": [_fp32("A", B=8, T=4096, H=32, C=64)],
    "gated_delta_speed": [HEADS_OF_128],
    "delta_segments_speed": [TWO_LONG_HEADS],
    "delta_backward_speed": [HEADS_OF_128],
    "gated_delta_backward_speed": [HEADS_OF_128],
    "delta_decoding_speed": [_bf16("v", B=256, T=1, H=32, V=128), _fp32("initial_state", N=256, H=32, K=128, V=128)],
    "kda_forward_speed": [FEATURE_DECAYS],
    "kda_speed": [FEATURE_DECAYS],
    "kda_softplus_speed": [FEATURE_DECAYS],
    "decoding_speed": [_bf16("k", B=256, T=1, H=64, K=64), _fp32("initial_state", N=256, H=64, K=64, V=64)],
    "walk_speed": [HEADS_OF_64],
    "walk_backward_speed": [_bf16("k", B=8, T=1024, H=64, K=64)],
    "dplr_speed": [HEADS_OF_64],
    "stretch_speed": [_bf16("k", B=4, T=32768, H=4, K=64)],
    "dplr_backward_speed": [HEADS_OF_64],
    "rwkv7_forward_speed": [HEADS_OF_64],
    "rwkv7_speed": [HEADS_OF_64],
    "rwkv7_unhinted_speed": [HEADS_OF_64],
    "rwkv7_long_speed": [_bf16("k", B=1, T=32768, H=16, K=64)],
    "rwkv7_head_speed": [_bf16("k", B=8, T=4096, H=32, K=128)],
    "add_norm_narrow_speed": [_bf16("x0", T=131072, D=1024)],
    "add_norm_wide_speed": [_bf16("x0", T=32768, D=4096)],
    "add_norm_padded_speed": [_bf16("x0", T=32768, D=5120)],
    "cross_entropy_speed": [_bf16("input", T=8192, V=128256)],
    "linear_cross_entropy_speed": [_bf16("x", T=16384, D=2048), _bf16("weight", V=128256, D=2048)],
    "mix_speed": [_bf16("hidden_states", B=16, T=4096, D=1024)],
    "key_update_speed": [_bf16("k", B=8, T=4096, D=4096)],
    "gate_speed": [HEADS_OF_64],
    "shift_speed": [_bf16("x", B=8, T=4096, D=4096)],
    "channel_mixing_speed": [_bf16("x", B=8, T=4096, D=2048), _bf16("key_weight", D=2048, F=8192)],
    "prepare_speed": [_bf16("k", B=32, T=4096, H=12, K=64)],
    "blend_speed": [_bf16("v", B=32, T=4096, H=12, K=64)],
    "finish_speed": [_bf16("o", B=32, T=4096, H=12, K=64)],
    "conv_forward_speed": CONVOLUTION,
    "conv_speed": CONVOLUTION,
    "gated_norm_speed": [_bf16("x", B=1, T=32768, H=32, D=128)],
    "deltanet_layer_speed": [_bf16("gate", B=1, T=16384, H=32, V=128), _bf16("qkv", B=1, T=16384, D=8192)],
    "model_speed": [Input("tokens", "int64", {"B": 8, "T": 4096})],
    "generation_speed": [Input("tokens", "int64", {"B": 1, "T": 1})],
    "large_generation_speed": [Input("tokens", "int64", {"B": 1, "T": 1})],
    "pooled_decoding_speed": [_bf16("v", B=256, T=1, H=32, V=128), _fp32("state_pool", N=272, H=32, K=128, V=128)],
}
SMALLEST_RWKV7 = Model(V=65536, D=768, layers=12, K=64, dtype="bfloat16")
MODELS = {
    "model_speed": SMALLEST_RWKV7,
    "generation_speed": SMALLEST_RWKV7,
    "large_generation_speed": SMALLEST_RWKV7._replace(D=2560, layers=32),
}


def in_brief(benchmark: str, *, sizes: bool) -> str:
    """The first input's axes, and the dtype of the work. Empty for a benchmark that is not in the table."""
    if benchmark not in INPUTS:
        return ""
    first = INPUTS[benchmark][0]
    return f"{first.shape if sizes else first.axes}, {MODELS.get(benchmark, first).dtype}"


def in_full(benchmark: str) -> str:
    """As sentences of Markdown."""
    sentences = [f"`{each.name}` is {each.shape}, in {each.dtype}." for each in INPUTS.get(benchmark, [])]
    if model := MODELS.get(benchmark):
        sizes = f"{model.layers} layers, D = {model.D}, K = {model.K} and V = {model.V}"
        sentences.append(f"The model is in {model.dtype}, with {sizes}.")
    return " ".join(sentences)
