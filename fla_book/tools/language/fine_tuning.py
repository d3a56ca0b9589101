"""Decides what `fla-book train --from` starts from: the checkpoint or the stored run, and which documents."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fla_book.ops.rwkv7.documents import count_targets, cut_documents, split_sequences
from fla_book.ops.rwkv7.model import RWKV7
from fla_book.tools.console import progress_bars
from fla_book.tools.errors import ToolError
from fla_book.tools.language.corpora import Documents
from fla_book.tools.language.documents import documents_of, documents_sha256
from fla_book.tools.language.opening import model_path, open_model, state_path
from fla_book.tools.language.run_folder import FILES, Origin, Progress
from fla_book.tools.language.settings import (
    EPOCHS,
    FEWEST_BETWEEN_SAVES,
    FEWEST_STEPS,
    MODEL_SIZES,
    SAVE_EVERY,
    STATE_LR,
    TUNING_WITH_KERNELS,
    TUNING_WITHOUT_KERNELS,
    WEIGHTS_LR,
    Settings,
    flag,
    new_settings,
    resumed_settings,
)
from fla_book.tools.language.starting import Request, Start, another_text
from fla_book.tools.language.text import TextFile
from fla_book.tools.language.tokenizers import tokenizer_for


def require_apart(folder: Path, checkpoint: Path | None, state: Path | None) -> None:
    """A run must not write where it read from, under any name or through any link."""
    sources = [checkpoint and model_path(checkpoint), state and state_path(state)]
    for source in (each for each in sources if each and each.exists()):
        if any(each.exists() and each.samefile(source) for each in (folder, *(folder / name for name in FILES))):
            raise ToolError(f"a run in {folder} would write over {source}, which it starts from; choose another --out")


def _weights_sha256(model: RWKV7) -> str:
    digest = hashlib.sha256()
    for name, weight in model.state_dict().items():
        digest.update(f"{name} {list(weight.shape)}".encode())
        digest.update(weight.numpy().data)
    return digest.hexdigest()


def _open(checkpoint: Path, state: Path | None, state_only: bool) -> RWKV7:
    model = open_model(checkpoint, state, kernels=False, dtype=torch.float32)
    if state_only:
        model.add_time_state()
    return model


def _sequences(documents: Sequence[bytes], vocab_size: int, length: int) -> tuple[list[Tensor], list[Tensor]]:
    tokenizer = tokenizer_for(vocab_size)
    with progress_bars() as bars:
        encoded = (tokenizer.encode(each) for each in bars.track(documents, description="Tokenising"))
        tokens = (torch.tensor([*each, *tokenizer.end_of_document], dtype=torch.int32) for each in encoded)
        sequences = cut_documents(tokens, length)
    if len(sequences) < 2:
        raise ToolError(
            f"the text is too short: it makes {len(sequences)} of the 2 sequences that are needed, since one is held "
            f"out. Give more documents, or a --length below {length} to cut them"
        )
    return split_sequences(sequences)


def _settings(request: Request, model: RWKV7, suits_kernels: bool) -> Settings:
    sizes = {name: getattr(model, name) for name in MODEL_SIZES}
    for name, size in sizes.items():
        if request.settings.get(name, size) != size:
            raise ToolError(f"{flag(name)} is {request.settings[name]}, but the checkpoint has {size}; leave it out")
    batches = TUNING_WITH_KERNELS if suits_kernels else TUNING_WITHOUT_KERNELS
    lr = STATE_LR if request.state_only else WEIGHTS_LR
    return new_settings(request.settings, Settings(steps=FEWEST_STEPS, lr=lr, **sizes, **batches._asdict()))


def new_tuning(request: Request, checkpoint: Path, files: Sequence[TextFile], suits_kernels: bool) -> Start:
    if not files:
        raise ToolError("fine-tuning needs documents; name text or JSONL files")
    documents = documents_of(files)
    model = _open(checkpoint, request.state, request.state_only)
    settings = _settings(request, model, suits_kernels)
    training, held_out = _sequences(documents, model.vocab_size, settings.length)
    epoch_steps = count_targets(training) / (settings.batch * settings.length)
    if "steps" not in request.settings:
        settings = dataclasses.replace(settings, steps=max(math.ceil(EPOCHS * epoch_steps), FEWEST_STEPS))
    # A few epochs can be enough to learn a short text by heart, so its best model may come long before the end.
    save_every = min(max(math.ceil(epoch_steps), FEWEST_BETWEEN_SAVES), SAVE_EVERY)
    origin = Origin(
        checkpoint=str(checkpoint),
        state=str(request.state) if request.state else None,
        sha256=_weights_sha256(model),
        vocab_size=model.vocab_size,
        inner_widths=list(model.inner_widths),
        has_time_state=model.time_state is not None,
        state_only=request.state_only,
    )
    progress = Progress(settings, documents_sha256(documents), save_every=save_every, origin=origin)
    return Start(progress, Documents(len(documents), training, held_out, settings), model)


def _reopen(request: Request, origin: Origin, is_needed: bool) -> RWKV7 | None:
    """The model that the run began with, if it is named again or needed. It may have been moved since."""
    checkpoint, state = request.checkpoint, request.state
    if checkpoint is None:
        checkpoint, state = Path(origin.checkpoint), Path(origin.state) if origin.state else None
        require_apart(request.folder, checkpoint, state)
        if not is_needed:
            return None
        if not checkpoint.exists():
            remedy = "name it with --from" + (", and add --state-only" if origin.state_only else "")
            raise ToolError(f"the run in {request.folder} needs {checkpoint}; if that has moved, {remedy}")
    model = _open(checkpoint, state, origin.state_only)
    if _weights_sha256(model) != origin.sha256:
        began = origin.checkpoint + (f" with the state {origin.state}" if origin.state else "")
        raise ToolError(
            f"the run in {request.folder} began from other weights, which were in {began}; "
            "name those, or choose another --out"
        )
    origin.checkpoint, origin.state = str(checkpoint), str(state) if state else None
    return model


def resumed_tuning(request: Request, progress: Progress, origin: Origin, files: Sequence[TextFile]) -> Start:
    if request.state_only != origin.state_only and (request.state_only or request.checkpoint):
        began = "with" if origin.state_only else "without"
        raise ToolError(f"the run in {request.folder} began {began} --state-only; do the same, or choose another --out")
    progress.settings = resumed_settings(progress.settings, request.settings, progress.done)
    documents = documents_of(files)
    if documents_sha256(documents) != progress.text_sha256:
        raise another_text(request.folder)
    model = _reopen(request, origin, is_needed=origin.state_only or not progress.done)
    training, held_out = _sequences(documents, origin.vocab_size, progress.settings.length)
    return Start(progress, Documents(len(documents), training, held_out, progress.settings), model)
