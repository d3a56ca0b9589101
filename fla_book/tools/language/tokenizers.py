"""The vocabularies that the commands know: bytes, and RWKV's World."""

import dataclasses
import functools
import importlib.resources
from collections.abc import Callable, Mapping

from fla_book.tools.errors import ToolError, require_packages
from fla_book.tools.language.settings import BYTE_VOCABULARY

WORLD_VOCABULARY = 65536


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[bytes], list[int]]
    spelling: Mapping[int, bytes]  # a token that has none ends the text
    end_of_document: tuple[int, ...] = ()


@functools.cache
def _world() -> Tokenizer:
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    world = TRIE_TOKENIZER(str(importlib.resources.files("rwkv") / "rwkv_vocab_v20230424.txt"))
    return Tokenizer(world.encodeBytes, world.idx2token, end_of_document=(0,))


def tokenizer_for(vocab_size: int) -> Tokenizer:
    if vocab_size == BYTE_VOCABULARY:
        return Tokenizer(list, {token: bytes([token]) for token in range(vocab_size)})
    if vocab_size != WORLD_VOCABULARY:
        known = f"{BYTE_VOCABULARY} (bytes) or {WORLD_VOCABULARY:,} (RWKV's World vocabulary)"
        remedy = "For others, use the class RWKV7 with your own tokenizer"
        raise ToolError(f"this model has {vocab_size:,} tokens; expected {known}. {remedy}")
    require_packages("rwkv", remedy="it has the World vocabulary's tokenizer; run `pip install rwkv`")
    return _world()
