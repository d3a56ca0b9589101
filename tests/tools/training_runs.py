"""What the tests of `fla-book train` and `fla-book generate` share."""

import os
import shlex
import signal
from pathlib import Path

import torch

from fla_book import RWKV7
from fla_book.tools.language import trainer

SIZES = shlex.split("--width 16 --head-size 16 --layers 1 --batch 4 --length 16 --lr 0.02 --no-kernels")
QUICK = ["text.txt", *SIZES, "--steps", "2"]


def weights_in(folder):
    return RWKV7.load(f"{folder}/model.pth").state_dict()


def stored_in(folder):
    return torch.load(f"{folder}/training.pt", weights_only=True)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def are_equal(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def interrupt_at(monkeypatch, chosen, interruption):
    real = trainer.draw_windows
    monkeypatch.setattr(trainer, "draw_windows", lambda *args: (args[-1] == chosen and interruption()) or real(*args))


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
