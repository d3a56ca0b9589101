# Extracted from chapters/*/*.py. Edit there, and run `fla-book extract`.
"""What the `api` cells define."""

from fla_book.ops.common.l2norm import l2norm, l2norm_ref
from fla_book.ops.layers.add_norm import DropoutAddLayerNorm, DropoutAddRMSNorm, dropout_add_layer_norm
from fla_book.ops.layers.add_norm import dropout_add_layer_norm_ref, dropout_add_rms_norm, dropout_add_rms_norm_ref
from fla_book.ops.layers.causal_conv import ShortConvolution, causal_conv1d, causal_conv1d_ref
from fla_book.ops.layers.gated_norm import FusedRMSNormGated, rms_norm_gated, rms_norm_gated_ref
from fla_book.ops.layers.squared_relu import squared_relu, squared_relu_ref
from fla_book.ops.layers.token_shift import token_shift, token_shift_ref
from fla_book.ops.losses.cross_entropy import FusedCrossEntropyLoss, cross_entropy, cross_entropy_ref
from fla_book.ops.losses.linear_cross_entropy import FusedLinearCrossEntropyLoss, linear_cross_entropy
from fla_book.ops.losses.linear_cross_entropy import linear_cross_entropy_ref
from fla_book.ops.recurrences.delta.chunk import chunk_delta_rule, chunk_gated_delta_rule
from fla_book.ops.recurrences.delta.kda.operators import chunk_kda, fused_recurrent_kda, fused_recurrent_kda_ref
from fla_book.ops.recurrences.delta.kda.reference import chunk_kda_ref
from fla_book.ops.recurrences.delta.recurrent import fused_recurrent_delta_rule, fused_recurrent_delta_rule_ref
from fla_book.ops.recurrences.delta.recurrent import fused_recurrent_gated_delta_rule
from fla_book.ops.recurrences.delta.recurrent import fused_recurrent_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.reference import chunk_delta_rule_ref, chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.dplr.chunk import chunk_dplr_delta_rule, chunk_rwkv7
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_mul_recurrent_rwkv7, fused_recurrent_dplr_delta_rule
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_recurrent_rwkv7
from fla_book.ops.recurrences.dplr.reference import chunk_dplr_delta_rule_ref, chunk_rwkv7_ref
from fla_book.ops.recurrences.dplr.reference import fused_mul_recurrent_rwkv7_ref, fused_recurrent_dplr_delta_rule_ref
from fla_book.ops.recurrences.dplr.reference import fused_recurrent_rwkv7_ref
from fla_book.ops.recurrences.linear.gla.operators import chunk_gla, fused_recurrent_gla, fused_recurrent_gla_ref
from fla_book.ops.recurrences.linear.gla.operators import fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref
from fla_book.ops.recurrences.linear.gla.reference import chunk_gla_ref
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.linear.ssd.decoding import selective_state_update, selective_state_update_ref
from fla_book.ops.recurrences.linear.ssd.operators import chunk_simple_gla, mamba_chunk_scan_combined
from fla_book.ops.recurrences.linear.ssd.reference import mamba_chunk_scan_combined_ref
from fla_book.ops.recurrences.triangular.inverse import solve_tril, solve_tril_ref
from fla_book.ops.recurrences.triangular.system import chunk_scaled_dot_kkt_fwd, chunk_scaled_dot_kkt_fwd_ref
from fla_book.ops.rwkv7.channel_mixing import channel_mixing_rwkv7, channel_mixing_rwkv7_torch
from fla_book.ops.rwkv7.gates import prepare_rwkv7, prepare_rwkv7_ref
from fla_book.ops.rwkv7.group_norm import finish_rwkv7, finish_rwkv7_ref
from fla_book.ops.rwkv7.key_update import fused_k_rwkv7, k_update_ref
from fla_book.ops.rwkv7.mixing import fused_addcmul_rwkv7, torch_addcmul_rwkv7
from fla_book.ops.rwkv7.model import RWKV7
from fla_book.ops.rwkv7.output_gate import gate_output_correction, gate_output_correction_ref
from fla_book.ops.rwkv7.value_residual import blend_values, blend_values_ref
from fla_book.ops.sequences.global_cumsum import chunk_global_cumsum, chunk_global_cumsum_ref
from fla_book.ops.sequences.local_cumsum import chunk_local_cumsum, chunk_local_cumsum_ref
from fla_book.ops.sequences.mean_pooling import mean_pooling, mean_pooling_ref
from fla_book.ops.sequences.packing import pack_sequence, pack_sequence_ref, prepare_lens, prepare_lens_ref
from fla_book.ops.sequences.packing import unpack_sequence, unpack_sequence_ref

# fmt: off
__all__ = ["DropoutAddLayerNorm", "DropoutAddRMSNorm", "FusedCrossEntropyLoss", "FusedLinearCrossEntropyLoss",
    "FusedRMSNormGated", "RWKV7", "ShortConvolution", "blend_values", "blend_values_ref", "causal_conv1d",
    "causal_conv1d_ref", "channel_mixing_rwkv7", "channel_mixing_rwkv7_torch", "chunk_delta_rule",
    "chunk_delta_rule_ref", "chunk_dplr_delta_rule", "chunk_dplr_delta_rule_ref", "chunk_gated_delta_rule",
    "chunk_gated_delta_rule_ref", "chunk_gla", "chunk_gla_ref", "chunk_global_cumsum", "chunk_global_cumsum_ref",
    "chunk_kda", "chunk_kda_ref", "chunk_local_cumsum", "chunk_local_cumsum_ref", "chunk_rwkv7", "chunk_rwkv7_ref",
    "chunk_scaled_dot_kkt_fwd", "chunk_scaled_dot_kkt_fwd_ref", "chunk_simple_gla", "chunk_simple_gla_ref",
    "cross_entropy", "cross_entropy_ref", "dropout_add_layer_norm", "dropout_add_layer_norm_ref",
    "dropout_add_rms_norm", "dropout_add_rms_norm_ref", "finish_rwkv7", "finish_rwkv7_ref", "fused_addcmul_rwkv7",
    "fused_k_rwkv7", "fused_mul_recurrent_rwkv7", "fused_mul_recurrent_rwkv7_ref", "fused_recurrent_delta_rule",
    "fused_recurrent_delta_rule_ref", "fused_recurrent_dplr_delta_rule", "fused_recurrent_dplr_delta_rule_ref",
    "fused_recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule_ref", "fused_recurrent_gla",
    "fused_recurrent_gla_ref", "fused_recurrent_kda", "fused_recurrent_kda_ref", "fused_recurrent_rwkv7",
    "fused_recurrent_rwkv7_ref", "fused_recurrent_simple_gla", "fused_recurrent_simple_gla_ref",
    "gate_output_correction", "gate_output_correction_ref", "k_update_ref", "l2norm", "l2norm_ref",
    "linear_cross_entropy", "linear_cross_entropy_ref", "mamba_chunk_scan_combined", "mamba_chunk_scan_combined_ref",
    "mean_pooling", "mean_pooling_ref", "pack_sequence", "pack_sequence_ref", "prepare_lens", "prepare_lens_ref",
    "prepare_rwkv7", "prepare_rwkv7_ref", "rms_norm_gated", "rms_norm_gated_ref", "selective_state_update",
    "selective_state_update_ref", "solve_tril", "solve_tril_ref", "squared_relu", "squared_relu_ref", "token_shift",
    "token_shift_ref", "torch_addcmul_rwkv7", "unpack_sequence", "unpack_sequence_ref"]
