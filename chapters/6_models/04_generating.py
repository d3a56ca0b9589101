# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Generating
#
# **Needs:** [Decoding RWKV-7](03_rwkv7_decoding.py).
#
# Our decoder gives the logits of the next token. In this chapter we make it write a text, and then several at once.

# %%
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7.block import State
from fla_book.ops.rwkv7.decoder import Decoder
from fla_book.ops.rwkv7.language_model import LanguageModel, require_in_vocabulary
from fla_book.runtime import INDICES, accumulator_dtype, require_integer, require_number, require_tensor
from fla_book.runtime.modules import hooks_ever_registered, runs_only_stock_code

# %% [markdown]
# ## Choosing a token
#
# To write, we draw a token from the model's prediction, feed it back in, and repeat. Two settings shape the draw. The
# logits $z$ are divided by a *temperature* $\theta$, so the probabilities are $p = \operatorname{softmax}(z / \theta)$.
# A low temperature favours the likeliest tokens, and at zero we simply take the likeliest.
#
# A large vocabulary also has thousands of unlikely tokens, which together are drawn quite often, and each of which can
# derail a text. So we may keep only the *nucleus*: the fewest tokens whose probabilities add up to `top_p`. In order of
# probability, a token is kept if the sum *before* it still falls short.

# %% tags=["figure"]
lab.draw_boxes(
    "Five tokens in order of probability; with top_p of 0.8, the first three are kept",
    {
        "Probabilities, sorted": [lab.Boxes([0.5, 0.25, 0.15], 0, 2), lab.Boxes([0.06, 0.04], width=2)],
        "The sum before each. With top_p = 0.8, three are kept": [
            lab.Boxes([0, 0.5, 0.75], 0, 2),
            lab.Boxes([0.9, 0.96], width=2),
        ],
    },
)


# %% tags=["ops"] module="rwkv7.generating"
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


# %% [markdown]
# The random numbers come from a *generator*. If the rows of a batch share one, what each draws depends on the others.
# So a row may bring its own.


# %% tags=["ops"] module="rwkv7.generating"
Generators = torch.Generator | Sequence[torch.Generator] | None


def draw_for_each(logits: Tensor, temperature: float, top_p: float, generator: Generators) -> Tensor:
    if not isinstance(generator, Sequence):
        return draw_tokens(logits, temperature, top_p, generator)
    rows = zip(logits.split(1), generator, strict=True)
    return torch.cat([draw_tokens(row, temperature, top_p, own) for row, own in rows])


# %% [markdown]
# ## One prompt
#
# The prompt is known in advance, so the chunked kernel can read it. That is the prefill, and as we want only the state,
# the head is skipped. We take it in pieces, so that even a whole book needs little memory. Its last token is held back,
# to be the decoder's first. To record a graph, the host must go through the model twice, which a short answer would not
# repay. So fewer than eight tokens are made with no graph.
#
# These shortcuts skip Python that may not be ours. A graph runs a hook only while it is recorded, and `features` goes
# around the hooks of the model itself. So a model with a hook, an adapter or a replaced `forward` anywhere in it is
# simply called, for the prompt and for each token. A hook can also arrive between two tokens, so `decode` looks for one
# before each step.

# %% tags=["ops"] module="rwkv7.generating"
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


# %% [markdown]
# ## Several prompts
#
# A step of decoding takes one token from each sequence, however long its past is. So prompts of unequal length differ
# only in the prefill. A transformer pads them, and masks the padding. We would have to keep it out of every state and
# cache. It is simpler to [pack](../1_triton/02_packed_sequences.py) the prompts, as the model then keeps them apart.
#
# The packed row is read in pieces too. Every piece has all the sequences, with their bounds clamped to it. Those that
# lie outside it are then empty, and an empty sequence hands its state on unchanged.

# %% tags=["figure"]
lab.draw_boxes(
    "Three prompts are packed without their last tokens, which make the first step of decoding",
    {
        "The prompts": [lab.Boxes("tile", 0), lab.Boxes("a", 1), lab.Boxes("kernel", 2)],
        "The prefill, with the bounds 0, 3, 3, 8": [lab.Boxes("til", 0), lab.Boxes("kerne", 2)],
        "The first step of decoding": [lab.Boxes("e", 0), lab.Boxes("a", 1), lab.Boxes("l", 2)],
    },
)


# %% tags=["ops"] module="rwkv7.generating"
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


# %% [markdown]
# The answers have unequal lengths too. One ends with a *stop token*, such as that which marks the end of a document.
# A graph cannot drop a row, so a row that has stopped stays in the batch, and we put its stop token in place of all
# that it draws later. To learn that every row has stopped, the host must wait for the GPU, once for each token.


# %% tags=["ops"] module="rwkv7.generating"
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


# %% [markdown]
# ## A model that writes
#
# The method `stream` yields each token as it is drawn. It is lazy: it does no work until it is asked for a token. Its
# arguments are checked at once all the same, so that an error points at the call that made it.


# %% fold="The checks of the arguments" tags=["ops"] module="rwkv7.generating"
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


# %% [markdown]
# `stream` joins the steps above, and the other two methods collect what it yields. The class that the package exports,
# `RWKV7`, is this one [with checkpoints added](06_checkpoints.py).


# %% tags=["ops"] module="rwkv7.generating"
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


# %% [markdown]
# ## Checks
#
# At a temperature of zero, each new token must be the likeliest one according to a single pass over the whole result.
# Two tokens can nearly tie, so we ask that the chosen one's logit be near the largest. On a GPU, the longer cases go
# through the graph.


# %% tags=["checks"] module="rwkv7.generating"
@lab.check(
    lab.case(sizes=(50, 16, 2, 16), B=1, T=3, count=3),
    lab.case(sizes=(50, 32, 2, 16), B=2, T=1, count=9, kernels=False),
    lab.full_size(sizes=(65536, 768, 12, 64), B=3, T=5000, count=40, dtype=BF16),
    lab.full_size(sizes=(256, 256, 4, 64), B=1, T=1, count=40, autocast=True),
)
def greedy_tokens_are_the_likeliest(
    sizes: Any, B: int, T: int, count: int, kernels: bool = True, dtype: torch.dtype = FP32, autocast: bool = False
) -> None:
    model = random_model(*sizes, kind=GeneratingModel).to(dtype).requires_grad_(False)  # type: ignore[misc]
    model.kernels, prompt = kernels, lab.labels(sizes[0], B, T)
    with torch.autocast(lab.DEVICE.type, BF16, enabled=autocast):
        text = model.generate(prompt, count, temperature=0)
        logits = model.head(model.features(text[:, :-1])[0][:, T - 1 :])
    lab.assert_close(text[:, :T], prompt)
    lab.assert_close(
        logits.gather(2, text[:, T:, None]), logits.amax(2, keepdim=True), tolerance=2 * lab.TOLERANCES[logits.dtype]
    )


@lab.check(
    lab.case(temperature=1, top_p=0.8, expected=[0.15, 0.5, 0, 0.25, 0]),
    lab.case(temperature=0.5, top_p=1, expected=[0.15**2, 0.5**2, 0.04**2, 0.25**2, 0.06**2]),
    lab.case(temperature=1e-20, top_p=1, expected=[0, 1, 0, 0, 0]),
    lab.case(temperature=9, top_p=1e-9, expected=[0, 1, 0, 0, 0]),
)
def draws_have_the_right_shares(temperature: float, top_p: float, expected: list[float]) -> None:
    p, weights = torch.tensor([[0.15, 0.5, 0.04, 0.25, 0.06], expected], device=lab.DEVICE)
    shares = draw_tokens(p.log().expand(50_000, 5), temperature, top_p).flatten().bincount(minlength=5) / 50_000
    lab.assert_close(shares, weights / weights.sum(), tolerance=0.02)


# %% [markdown]
# In a batch, each prompt must get what it gets alone: the same draws, up to the same stop token. A quarter of this
# vocabulary stops, so the rows end at different steps. The model is in `float32`. In 16 bits, a batch of another shape
# rounds in another way, which now and then changes a token.


# %% tags=["checks"] module="rwkv7.generating"
@lab.check(lab.case(lengths=[3, 1], count=2, kernels=True), lab.case(lengths=[5, 1, 40, 2], count=9, kernels=False))
def prompts_get_what_they_get_alone(lengths: list[int], count: int, kernels: bool, batched: Any = list) -> None:
    model, prompts = random_model(D=16, kind=GeneratingModel), [lab.labels(50, each) for each in lengths]
    model.kernels = kernels
    own, again = ([torch.Generator(lab.DEVICE).manual_seed(seed) for seed in lengths] for _ in range(2))
    options = {"max_new_tokens": count, "temperature": 0.3, "stop_tokens": range(12)}
    together = model.generate_batch(given := batched(prompts), **options, generator=own)
    for n, prompt in enumerate(prompts):
        alone = model.generate(prompt, **options, generator=again[n])
        lab.assert_close(together[n][len(given[n]) :], alone[len(prompt) :], name=f"answer {n}")


# %%
lab.run(greedy_tokens_are_the_likeliest, draws_have_the_right_shares, prompts_get_what_they_get_alone)

# %% [markdown]
# Padding on the left will not do, since the state remembers it.


# %%
def padded(prompts):
    return nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")


with lab.rejected():
    prompts_get_what_they_get_alone.function([1] * 15 + [30], 9, kernels=False, batched=padded)

# %% [markdown]
# ## Takeaways
#
# - Read a prompt by chunks, and write by steps. Take a shortcut only where it skips no one's Python.
# - Pack prompts of unequal length. After the prefill, every sequence is a state of the same size.
#
# ## Exercises
#
# **1.** Many requests begin with the same long text. How can it be read just once?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Keep the state after it, and pass that to `generate`. The model never modifies a state that it is given, so any number
# of requests can start from the same one. For a batch of them, expand it.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
model, shared, requests = random_model(kind=GeneratingModel), lab.labels(50, 1, 40), lab.labels(50, 3, 5)
model.kernels = False
state = [[each.expand(3, *each.shape[1:]) for each in layer] for layer in model(shared)[1]]
joined = torch.cat([shared.expand(3, 40), requests], dim=1)
lab.assert_close(model(requests, state)[0], model(joined)[0][:, 40:])
written = model.generate(requests, 4, temperature=0, state=state)
assert torch.equal(written, model.generate(joined, 4, temperature=0)[:, 40:])

# %% [markdown]
# ## Sources
#
# - Drawing from the nucleus is due to Ari Holtzman, Jan Buys, Li Du, Maxwell Forbes and Yejin Choi,
#   [The Curious Case of Neural Text Degeneration](https://arxiv.org/abs/1904.09751).
