# Extracted from chapters/6_models/06_checkpoints.py. Edit there, and run `fla-book extract`.
"""The class `RWKV7`."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.rwkv7.block import State
from fla_book.ops.rwkv7.checkpoints import is_the_writer, made_whole, model_and_weights, named_tensors
from fla_book.ops.rwkv7.checkpoints import official_weights, read_time_state, require_only_a_state, state_from
from fla_book.ops.rwkv7.checkpoints import with_time_state_by_layer, with_unused
from fla_book.ops.rwkv7.generating import GeneratingModel
from fla_book.runtime import FLOATS, INDICES, StrPath, accumulator_dtype, require_choice, require_cu_seqlens
from fla_book.runtime import require_flag, require_tensor
from fla_book.runtime.checkpoint_files import read_checkpoint, write_checkpoint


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
