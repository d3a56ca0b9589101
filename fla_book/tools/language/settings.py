"""What a training run is asked to do: its text, and its sizes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fla_book.lab.files import book_text
from fla_book.tools.errors import ToolError


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run's result, apart from its text and its machine."""

    steps: int
    width: int
    layers: int
    head_size: int
    batch: int
    length: int
    lr: float
    seed: int = 0


ON_A_GPU = Settings(steps=400, width=256, layers=4, head_size=64, batch=32, length=256, lr=3e-3)
ON_A_CPU = Settings(steps=400, width=128, layers=2, head_size=32, batch=16, length=64, lr=4e-3)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def new_settings(asked: Mapping[str, Any], on_gpu: bool) -> Settings:
    settings = dataclasses.replace(ON_A_GPU if on_gpu else ON_A_CPU, **asked)
    if not 0 < settings.lr <= 1:
        raise ToolError(f"--lr is {settings.lr}; expected a number above 0, and at most 1")
    if settings.width % settings.head_size:
        raise ToolError(
            f"--width is {settings.width}; expected a multiple of --head-size, which is {settings.head_size}"
        )
    return settings


def resumed_settings(stored: Settings, asked: Mapping[str, Any], done: int) -> Settings:
    """Only the number of steps may change."""
    for name, value in asked.items():
        if name != "steps" and value != getattr(stored, name):
            began = f"{flag(name)} {getattr(stored, name)}"
            raise ToolError(f"this run began with {began}, not {value}; leave that option out, or choose another --out")
    if asked.get("steps", done) < done:
        raise ToolError(f"--steps is {asked['steps']}, but this run has already taken {done}")
    return dataclasses.replace(stored, **asked)


def read_text(files: Sequence[Path]) -> bytes:
    """The files' bytes as they are, end to end, or else the book's."""
    texts = [path.read_bytes() for path in files] or [book_text()]
    for path, text in zip(files, texts, strict=False):
        if not text:
            raise ToolError(f"{path} is empty; expected a text to train on")
    return b"".join(texts)


def require_enough(text: bytes, length: int) -> None:
    if len(text) < (least := 10 * (length + 1)):
        raise ToolError(
            f"the text is too short, at {len(text):,} bytes: a tenth is held out, so --length {length} needs {least:,}"
        )
