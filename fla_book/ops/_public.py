# Extracted from chapters/*.py. Edit there, and run `fla-book extract`.
"""What the cells tagged `api` define."""

from fla_book.ops.add_norm_forward import dropout_add_layer_norm_ref, dropout_add_rms_norm_ref
from fla_book.ops.channel_mixing import channel_mixing_rwkv7, channel_mixing_rwkv7_torch
from fla_book.ops.chunk_rwkv7 import chunk_dplr_delta_rule, chunk_rwkv7
from fla_book.ops.cross_entropy import FusedCrossEntropyLoss, cross_entropy, cross_entropy_ref
from fla_book.ops.delta_decoding import (
    fused_recurrent_delta_rule,
    fused_recurrent_delta_rule_ref,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gated_delta_rule_ref,
)
from fla_book.ops.delta_rule import chunk_delta_rule_ref, chunk_gated_delta_rule_ref
from fla_book.ops.delta_rule_backward import chunk_delta_rule, chunk_gated_delta_rule
from fla_book.ops.dplr_rule import chunk_dplr_delta_rule_ref, chunk_rwkv7_ref
from fla_book.ops.dropout_add_norm import (
    DropoutAddLayerNorm,
    DropoutAddRMSNorm,
    dropout_add_layer_norm,
    dropout_add_rms_norm,
)
from fla_book.ops.finishing import finish_rwkv7, finish_rwkv7_ref
from fla_book.ops.generating import RWKV7
from fla_book.ops.global_cumsum import chunk_global_cumsum, chunk_global_cumsum_ref
from fla_book.ops.keys_and_gates import fused_k_rwkv7, gate_output_correction, gate_output_correction_ref, k_update_ref
from fla_book.ops.linear_attention_backward import chunk_simple_gla
from fla_book.ops.linear_cross_entropy import (
    FusedLinearCrossEntropyLoss,
    linear_cross_entropy,
    linear_cross_entropy_ref,
)
from fla_book.ops.local_cumsum import chunk_local_cumsum, chunk_local_cumsum_ref
from fla_book.ops.mean_pooling import mean_pooling, mean_pooling_ref
from fla_book.ops.mixing import fused_addcmul_rwkv7, torch_addcmul_rwkv7
from fla_book.ops.packed_sequences import (
    pack_sequence,
    pack_sequence_ref,
    prepare_lens,
    prepare_lens_ref,
    unpack_sequence,
    unpack_sequence_ref,
)
from fla_book.ops.preparation import blend_values, blend_values_ref, prepare_rwkv7, prepare_rwkv7_ref
from fla_book.ops.recurrence import fused_mul_recurrent_rwkv7_ref, fused_recurrent_dplr_delta_rule_ref
from fla_book.ops.recurrence_backward import (
    fused_mul_recurrent_rwkv7,
    fused_recurrent_dplr_delta_rule,
    fused_recurrent_rwkv7,
    fused_recurrent_rwkv7_ref,
)
from fla_book.ops.row_norms import l2norm, l2norm_ref
from fla_book.ops.start_here import squared_relu, squared_relu_ref
from fla_book.ops.states import chunk_simple_gla_ref
from fla_book.ops.token_shift import token_shift, token_shift_ref
from fla_book.ops.triangular_inverse import solve_tril, solve_tril_ref
from fla_book.ops.triangular_system import chunk_scaled_dot_kkt_fwd, chunk_scaled_dot_kkt_fwd_ref

__all__ = [
    "DropoutAddLayerNorm",
    "DropoutAddRMSNorm",
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "RWKV7",
    "blend_values",
    "blend_values_ref",
    "channel_mixing_rwkv7",
    "channel_mixing_rwkv7_torch",
    "chunk_delta_rule",
    "chunk_delta_rule_ref",
    "chunk_dplr_delta_rule",
    "chunk_dplr_delta_rule_ref",
    "chunk_gated_delta_rule",
    "chunk_gated_delta_rule_ref",
    "chunk_global_cumsum",
    "chunk_global_cumsum_ref",
    "chunk_local_cumsum",
    "chunk_local_cumsum_ref",
    "chunk_rwkv7",
    "chunk_rwkv7_ref",
    "chunk_scaled_dot_kkt_fwd",
    "chunk_scaled_dot_kkt_fwd_ref",
    "chunk_simple_gla",
    "chunk_simple_gla_ref",
    "cross_entropy",
    "cross_entropy_ref",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_ref",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_ref",
    "finish_rwkv7",
    "finish_rwkv7_ref",
    "fused_addcmul_rwkv7",
    "fused_k_rwkv7",
    "fused_mul_recurrent_rwkv7",
    "fused_mul_recurrent_rwkv7_ref",
    "fused_recurrent_delta_rule",
    "fused_recurrent_delta_rule_ref",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_dplr_delta_rule_ref",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_ref",
    "fused_recurrent_rwkv7",
    "fused_recurrent_rwkv7_ref",
    "gate_output_correction",
    "gate_output_correction_ref",
    "k_update_ref",
    "l2norm",
    "l2norm_ref",
    "linear_cross_entropy",
    "linear_cross_entropy_ref",
    "mean_pooling",
    "mean_pooling_ref",
    "pack_sequence",
    "pack_sequence_ref",
    "prepare_lens",
    "prepare_lens_ref",
    "prepare_rwkv7",
    "prepare_rwkv7_ref",
    "solve_tril",
    "solve_tril_ref",
    "squared_relu",
    "squared_relu_ref",
    "token_shift",
    "token_shift_ref",
    "torch_addcmul_rwkv7",
    "unpack_sequence",
    "unpack_sequence_ref",
]
