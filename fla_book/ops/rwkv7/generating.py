# Extracted from chapters/6_models/04_generating.py. Edit there, and run `fla-book extract`.
"""Sampling and writing, for one prompt or several."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fla_book.ops.rwkv7.block import State
from fla_book.ops.rwkv7.decoder import Decoder
from fla_book.ops.rwkv7.language_model import LanguageModel, require_in_vocabulary
from fla_book.runtime import INDICES, accumulator_dtype, require_integer, require_number, require_tensor
from fla_book.runtime.modules import hooks_ever_registered, runs_only_stock_code


def draw_tokens(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator | None = None) -> Tensor:
    """A `[B, 1]` token for each row of `[B, V]` logits."""
    if temperature < 1e-30:
        return logits.argmax(-1, keepdim=True)
    z = logits.to(accumulator_dtype(logits.dtype))
    p = ((z - z.amax(-1, keepdim=True)) / temperature).softmax(-1)  # subtract first, or a tiny temperature overflows
    if top_p == 1:
        return torch.multinomial(p, 1, generator=generator)
    p, order = p.sort(descending=True, stable=True)
    return order.gather(-1, torch.multinomial(p * (p.cumsum(-1) - p < max(top_p, 1e-30)), 1, generator=generator))


Generators = torch.Generator | Sequence[torch.Generator] | None


def draw_for_each(logits: Tensor, temperature: float, top_p: float, generator: Generators) -> Tensor:
    if not isinstance(generator, Sequence):
        return draw_tokens(logits, temperature, top_p, generator)
    rows = zip(logits.split(1), generator, strict=True)
    return torch.cat([draw_tokens(row, temperature, top_p, own) for row, own in rows])


PROMPT_PIECE, FEWEST_FOR_A_GRAPH = 4096, 8


def logits_by_calls(model: LanguageModel, tokens: Tensor, state: Any) -> tuple[Tensor, State]:
    """The `[B, V]` logits after the last token, and the state."""
    with torch.no_grad():
        for piece in tokens.split(max(PROMPT_PIECE // len(tokens), 1), dim=1):  # shorter, as they all get logits
            logits, state = model(piece, state)
    return logits[:, -1], state


def start_decoder(model: LanguageModel, prompt: Tensor, state: Any, count: int) -> Decoder:
    with torch.no_grad():
        for piece in prompt[:, :-1].split(PROMPT_PIECE, dim=1):  # at least one, and an empty one gives a state too
            state = model.features(piece, state)[1]
    return Decoder(model, state, prompt.is_cuda and count >= FEWEST_FOR_A_GRAPH)


def decode(model: LanguageModel, prompt: Tensor, state: Any, count: int, *draw: Any) -> Iterator[Tensor]:
    decoder = start_decoder(model, prompt, state, count) if runs_only_stock_code(model) else None
    tokens, hooks = prompt, hooks_ever_registered()
    for _ in range(count):
        if decoder is not None and hooks != hooks_ever_registered():
            hooks = hooks_ever_registered()
            if not runs_only_stock_code(model):
                state, decoder = decoder.state, None
        if decoder is None:
            logits, state = logits_by_calls(model, tokens, state)
        else:
            logits = decoder(tokens[:, -1:])
        tokens = draw_for_each(logits, *draw)
        yield tokens.clone()  # the caller may change it


def end_to_end(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `[1, T]` packed tokens, and their `cu_seqlens`."""
    tokens = torch.cat(list(sequences))
    return tokens[None], torch.tensor([0, *itertools.accumulate(map(len, sequences))], device=tokens.device)


def read_packed(model: LanguageModel, sequences: Sequence[Tensor], state: Any) -> Any:
    tokens, cu_seqlens = end_to_end(sequences)
    read = model.features if runs_only_stock_code(model) else model
    with torch.no_grad():
        for start in range(0, tokens.shape[1], PROMPT_PIECE):
            piece = tokens[:, start : start + PROMPT_PIECE]
            state = read(piece, state, (cu_seqlens - start).clamp(0, piece.shape[1]))[1]
    return state


def decode_each(model: LanguageModel, prompts: list[Tensor], state: Any, count: int, *draw: Any) -> Iterator[Tensor]:
    if len({len(each) for each in prompts}) > 1:
        state = read_packed(model, [each[:-1] for each in prompts], state)
        prompts = [each[-1:] for each in prompts]
    yield from decode(model, torch.stack(prompts), state, count, *draw)


def until_stopped(steps: Iterator[Tensor], stop_tokens: Tensor) -> Iterator[Tensor]:
    last = None
    for tokens in steps:
        last = tokens if last is None else torch.where(torch.isin(last, stop_tokens), last, tokens)
        yield last.clone()
        if torch.isin(last, stop_tokens).all():
            return


def up_to_first_stop(tokens: Tensor, stop_tokens: Tensor) -> Tensor:
    stops = torch.isin(tokens, stop_tokens).nonzero()
    return tokens[: int(stops[0]) + 1] if len(stops) else tokens


def checked_prompt(name: str, prompt: Any, model: LanguageModel, *layouts: str) -> Tensor:
    if isinstance(prompt, str):
        raise TypeError(f"{name} is of type str; expected tokens, such as `prompt.encode()` for a model of bytes")
    if isinstance(prompt, Sequence):
        try:
            prompt = torch.tensor(list(prompt), dtype=None if len(prompt) else torch.int64)
        except (TypeError, ValueError, RuntimeError) as error:
            expected = "tokens, or equally long lists of them. For several prompts of any lengths, use generate_batch"
            raise ValueError(f"{name} cannot be read ({error}); expected {expected}") from error
    require_tensor(name, prompt, *layouts, dtypes=INDICES)
    if prompt.numel() == 0:
        raise ValueError(f"{name} has shape {list(prompt.shape)}; expected at least one token")
    require_in_vocabulary(name, prompt, model.vocab_size)
    return prompt.to(next(model.parameters()).device, torch.int64, copy=True)


def is_batch(prompt: Any) -> bool:
    if isinstance(prompt, Tensor):
        return prompt.ndim > 1
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Sequence) or (isinstance(first, Tensor) and first.ndim > 0)


def checked_prompts(name: str, prompts: Any, model: LanguageModel) -> list[Tensor]:
    if not is_batch(prompts):
        raise ValueError(f"{name} holds no prompts; expected a list of one or more, each a list or tensor of tokens")
    if isinstance(prompts, Tensor):
        return list(checked_prompt(name, prompts, model, "B T"))
    return [checked_prompt(f"{name}[{n}]", each, model, "T") for n, each in enumerate(prompts)]


def checked_stop_tokens(stop_tokens: Any, model: LanguageModel) -> Tensor:
    listed = stop_tokens.tolist() if isinstance(stop_tokens, Tensor) else stop_tokens
    if isinstance(listed, str) or not isinstance(listed, Collection):
        raise TypeError(f"stop_tokens is {listed!r}; expected a list of tokens")
    tokens = [require_integer("a stop token", each, at_least=0, at_most=model.vocab_size - 1) for each in listed]
    return torch.tensor(tokens, dtype=torch.int64, device=next(model.parameters()).device)


def require_generators(generator: Any, B: int) -> None:
    is_list = isinstance(generator, list | tuple)
    if is_list and len(generator) != B:
        raise ValueError(f"generator has {len(generator)} entries; expected one for each of the {B} prompts")
    for each in generator if is_list else [generator]:
        if not isinstance(each, torch.Generator | None):
            raise TypeError(f"generator is of type {type(each).__name__}; expected a torch.Generator")


Tokens = Tensor | Sequence[int]


class GeneratingModel(LanguageModel):
    def stream(
        self,
        prompt: Tokens | Sequence[Tokens],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop_tokens: Collection[int] = (),
        state: State | None = None,
        generator: Generators = None,
    ) -> Iterator[Tensor]:
        """As `generate`, but yields each new token as it is drawn: `[B, 1]`, or `[1]` for a prompt with no batch.

        It also takes a list of B prompts of any lengths.
        """
        has_batch = is_batch(prompt)
        if has_batch:
            prompts = checked_prompts("prompt", prompt, self)
        else:
            prompts = [checked_prompt("prompt", prompt, self, "T")]
        count = require_integer("max_new_tokens", max_new_tokens, at_least=0)
        temperature = require_number("temperature", temperature, at_least=0)
        top_p = require_number("top_p", top_p, at_least=0, at_most=1)
        require_generators(generator, len(prompts))
        steps = decode_each(self, prompts, state, count, temperature, top_p, generator)
        if len(stops := checked_stop_tokens(stop_tokens, self)):
            steps = until_stopped(steps, stops)
        return steps if has_batch else (tokens[0] for tokens in steps)

    def generate(
        self,
        prompt: Tokens,
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop_tokens: Collection[int] = (),
        state: State | None = None,
        generator: Generators = None,
    ) -> Tensor:
        """The prompt, followed by up to `max_new_tokens` more.

        Args:
            prompt: `[T]` or `[B, T]` tokens, with T at least 1: a tensor on any device, a list or bytes.
            temperature: Divides the logits. At 0, the likeliest token is taken.
            top_p: Draw only from the likeliest tokens whose probabilities add up to this.
            stop_tokens: A row ends with the first of these that it draws, and repeats that until all rows have ended.
            state: The state after whatever came before the prompt. It is not modified.
            generator: On the model's device, or a list with one for each row. None uses torch's own.

        Returns:
            An int64 tensor on the model's device, with as many axes as the prompt.
        """
        prompt = checked_prompt("prompt", prompt, self, "T", "B T")
        draw: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "generator": generator}
        steps = self.stream(prompt, max_new_tokens, stop_tokens=stop_tokens, state=state, **draw)
        return torch.cat([prompt, *steps], dim=-1)

    def generate_batch(
        self,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop_tokens: Collection[int] = (),
        state: State | None = None,
        generator: Generators = None,
    ) -> list[Tensor]:
        """What `generate` gives for each of these prompts alone, computed together. They may have any lengths.

        To draw the same random numbers as alone, give `generator` a list, with one for each prompt. A `state` has a
        row for each.
        """
        prompts, stops = checked_prompts("prompts", prompts, self), checked_stop_tokens(stop_tokens, self)
        draw: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "generator": generator}
        steps = self.stream(prompts, max_new_tokens, stop_tokens=stop_tokens, state=state, **draw)
        answers = torch.cat([stops.new_empty(len(prompts), 0), *steps], dim=1)
        return [torch.cat([each, up_to_first_stop(new, stops)]) for each, new in zip(prompts, answers, strict=True)]
