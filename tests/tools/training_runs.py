"""What the tests of `fla-book train` and `fla-book generate` share."""

import os
import shlex
import signal
import subprocess
import sys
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
    real = trainer.share_of_peak
    monkeypatch.setattr(trainer, "share_of_peak", lambda *args: (args[0] == chosen and interruption()) or real(*args))


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def in_two_processes(*words):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    words = [*torchrun, "--nproc-per-node", "2", *words]
    return subprocess.run(words, capture_output=True, text=True, env=environment, timeout=300)
