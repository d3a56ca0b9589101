"""`fla-book generate`: text from a checkpoint, for one prompt or several."""

import codecs
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fla_book.ops.rwkv7.model import RWKV7
from fla_book.ops.rwkv7.training import has_bfloat16
from fla_book.runtime import kernel_obstacle
from fla_book.tools.errors import ToolError
from fla_book.tools.language import hardware
from fla_book.tools.language.opening import open_model
from fla_book.tools.language.tokenizers import tokenizer_for

BETWEEN_TEXTS = "- - -\n"


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop_texts: Sequence[str]
    stop_tokens: Sequence[int]


class Answer:
    """What is written for one prompt, up to the first of the `stops`. One may begin or end inside a token."""

    def __init__(self, stops: Sequence[bytes]) -> None:
        self.stops, self.has_stopped = stops, False
        self.held = b""  # the last bytes, which may yet turn out to begin a stop
        self.held_length = max(map(len, stops), default=1) - 1

    def add(self, spelling: bytes | None) -> bytes:
        """Takes a token, or None for a stop token. Returns the bytes that are now sure to be part of the answer."""
        if self.has_stopped:
            return b""
        text = self.held + (spelling or b"")
        starts = [text.index(each) for each in self.stops if each in text]
        if starts or spelling is None:
            self.has_stopped = True
            return text[: min(starts, default=len(text))]
        sure = max(len(text) - self.held_length, 0)
        self.held = text[sure:]
        return text[:sure]


def load_model(path: Path, device: torch.device, state: Path | None = None) -> RWKV7:
    dtype = torch.bfloat16 if has_bfloat16(device) else None
    return open_model(path, state, kernels=hardware.suits_kernels(device), device=device, dtype=dtype)


def _generator(device: torch.device, seed: int | None) -> torch.Generator:
    generator = torch.Generator(device)
    return generator.manual_seed(generator.seed() if seed is None else seed)


def _answer(model: RWKV7, prompts: Sequence[bytes], sampling: Sampling) -> Iterator[list[bytes]]:
    """For each step, the bytes that it adds to each prompt's answer. The options are checked before the first."""
    tokenizer, device = tokenizer_for(model.vocab_size), model.emb.weight.device
    stop_tokens = {*sampling.stop_tokens, *(set(range(model.vocab_size)) - tokenizer.spelling.keys())}
    try:
        steps = model.stream(
            [tokenizer.encode(each or b"\n") for each in prompts],
            sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop_tokens=stop_tokens,
            generator=[_generator(device, sampling.seed) for _ in prompts],  # so that each draws as it would alone
        )
    except ValueError as error:
        raise ToolError(str(error)) from error
    answers = [Answer([os.fsencode(each) for each in sampling.stop_texts]) for _ in prompts]

    def pieces() -> Iterator[list[bytes]]:
        for tokens in steps:
            spellings = [None if each in stop_tokens else tokenizer.spelling[each] for each in tokens[:, 0].tolist()]
            yield [answer.add(each) for answer, each in zip(answers, spellings, strict=True)]
            if all(each.has_stopped for each in answers):
                break
        yield [each.add(None) for each in answers]

    return pieces()


def _show(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _show_as_it_comes(prompt: bytes, steps: Iterator[list[bytes]]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character can span several tokens
    _show(decoder.decode(prompt))
    for (piece,) in steps:
        _show(decoder.decode(piece))
    _show(decoder.decode(b"\n", final=True))


def _show_all(prompts: Sequence[bytes], steps: Iterator[list[bytes]], as_jsonl: bool) -> None:
    answers = [b"".join(pieces) for pieces in zip(*steps, strict=True)]
    for n, pair in enumerate(zip(prompts, answers, strict=True)):
        prompt, answer = (each.decode(errors="replace") for each in pair)
        if as_jsonl:
            _show(json.dumps({"prompt": prompt, "completion": answer}) + "\n")
        else:
            _show(f"{BETWEEN_TEXTS if n else ''}{prompt}{answer}\n")


def write(path: Path, state: Path | None, prompts: Sequence[str], sampling: Sampling, as_jsonl: bool) -> None:
    if "" in sampling.stop_texts:
        raise ToolError("--stop is empty; expected the text at which to stop")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    starts, model = [os.fsencode(each) for each in prompts], load_model(path, device, state)
    if kernel_obstacle(device):
        print(hardware.way_taken(model.kernels, device), file=sys.stderr)
    steps = _answer(model, starts, sampling)
    if len(starts) == 1 and not as_jsonl:
        _show_as_it_comes(starts[0], steps)
    else:
        _show_all(starts, steps, as_jsonl)
