"""What a training run is asked to do: its sizes and its rate."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from fla_book.tools.errors import ToolError

BYTE_VOCABULARY = 256
SAVE_EVERY = 50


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


WITH_KERNELS = Settings(steps=400, width=256, layers=4, head_size=64, batch=32, length=256, lr=3e-3)
WITHOUT_KERNELS = Settings(steps=400, width=128, layers=2, head_size=32, batch=16, length=64, lr=4e-3)


class Batches(NamedTuple):
    batch: int
    length: int


# For fine-tuning, where the checkpoint gives the model's sizes, and the text the number of steps.
MODEL_SIZES = "width", "layers", "head_size"
TUNING_WITH_KERNELS, TUNING_WITHOUT_KERNELS = Batches(batch=8, length=1024), Batches(batch=2, length=512)
EPOCHS, FEWEST_STEPS, FEWEST_BETWEEN_SAVES = 3, 20, 5
WEIGHTS_LR, STATE_LR = 1e-5, 1e-2


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def new_settings(asked: Mapping[str, Any], defaults: Settings) -> Settings:
    settings = dataclasses.replace(defaults, **asked)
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
