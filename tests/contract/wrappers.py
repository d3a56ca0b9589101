"""The operators that only hand their arguments to another one, under other names."""

import dataclasses
from collections.abc import Callable

import fla_book


@dataclasses.dataclass(frozen=True)
class Wrapper:
    target: Callable
    renames: dict[str, str]  # from the wrapper's name for an argument to the target's


RWKV7_NAMES = {"r": "q", "w": "gk"}
WRAPPERS = {
    "chunk_rwkv7": Wrapper(fla_book.chunk_dplr_delta_rule, RWKV7_NAMES),
    "fused_recurrent_rwkv7": Wrapper(fla_book.fused_recurrent_dplr_delta_rule, RWKV7_NAMES),
}
