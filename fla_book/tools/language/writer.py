"""`fla-book generate`: text from a checkpoint, printed as it is written."""

import codecs
import dataclasses
import importlib.resources
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from fla_book.ops.rwkv7.generating import RWKV7
from fla_book.ops.rwkv7.training import has_bfloat16
from fla_book.runtime import kernel_obstacle
from fla_book.tools.errors import ToolError, require_packages
from fla_book.tools.language import hardware
from fla_book.tools.language.run_folder import MODEL, PROGRESS
from fla_book.tools.language.settings import BYTE_VOCABULARY

WORLD_VOCABULARY = 65536


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[bytes], list[int]]
    spelling: Mapping[int, bytes]  # a token that has none ends the text


def tokenizer_for(vocab_size: int) -> Tokenizer:
    if vocab_size == BYTE_VOCABULARY:
        return Tokenizer(list, {token: bytes([token]) for token in range(vocab_size)})
    if vocab_size != WORLD_VOCABULARY:
        known = f"{BYTE_VOCABULARY} (bytes) or {WORLD_VOCABULARY:,} (RWKV's World vocabulary)"
        raise ToolError(f"this model has {vocab_size:,} tokens; expected {known}. For others, use RWKV7.generate")
    require_packages("rwkv", remedy="it has the World vocabulary's tokenizer; run `pip install rwkv`")
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    world = TRIE_TOKENIZER(str(importlib.resources.files("rwkv") / "rwkv_vocab_v20230424.txt"))
    return Tokenizer(world.encodeBytes, world.idx2token)


def load_model(path: Path, device: torch.device) -> RWKV7:
    """From a checkpoint, or from a run's folder."""
    if path.name == PROGRESS and path.with_name(MODEL).exists():
        raise ToolError(f"{path} is for resuming; to generate, name {path.parent} or its {MODEL}")
    remedy = ""
    if path.is_dir():
        if (path / PROGRESS).exists():
            remedy = f". Run the same `fla-book train` again, which writes it from {PROGRESS}"
        path = path / MODEL
    dtype = torch.bfloat16 if has_bfloat16(device) else None
    try:
        model = RWKV7.load(path, kernels=hardware.suits_kernels(device), device=device, dtype=dtype)
    except (ValueError, FileNotFoundError) as error:
        raise ToolError(f"{error}{remedy}") from error
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ToolError(f"{path} cannot write anything: its {name} holds NaN or infinity{remedy}")
    return model


def write(path: Path, prompt: str, count: int, *, temperature: float, top_p: float, seed: int | None) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    generator = torch.Generator(device)
    generator.manual_seed(generator.seed() if seed is None else seed)
    start, model = os.fsencode(prompt), load_model(path, device)
    if kernel_obstacle(device):
        print(hardware.way_taken(model.kernels, device), file=sys.stderr)
    try:
        tokenizer = tokenizer_for(model.vocab_size)
        tokens = tokenizer.encode(start or b"\n")
        steps = model.stream(tokens, count, temperature=temperature, top_p=top_p, generator=generator)
    except ValueError as error:
        raise ToolError(str(error)) from error

    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character can span several tokens

    def show(piece: bytes, final: bool = False) -> None:
        sys.stdout.buffer.write(decoder.decode(piece, final).encode())
        sys.stdout.buffer.flush()

    show(start)
    for token in map(int, steps):
        if token not in tokenizer.spelling:
            break
        show(tokenizer.spelling[token])
    show(b"\n", final=True)
