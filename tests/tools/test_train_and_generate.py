"""`fla-book train` and `fla-book generate`, as a user meets them."""

import functools
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from training_runs import are_equal, contents_of, in_two_processes, interrupt_at, weights_in

from fla_book import RWKV7, lab
from fla_book.tools.language import processes, run_folder, trainer

pytestmark = pytest.mark.usefixtures("beside_a_text")

TINY = shlex.split("text.txt --width 32 --head-size 16 --layers 2 --batch 4 --length 16 --lr 0.02")
TINY += ["--steps", "30", "--save-every", "10"]
FORMAT_1 = Path(__file__).with_name("training_format_1.pt")


def test_it_learns_and_then_writes(command):
    code, output = command("train", *TINY, "--steps", "100")
    assert code == 0
    assert ("There is no GPU, so this uses the PyTorch path." in output) == (lab.DEVICE.type == "cpu")
    entropy, loss = (float(re.findall(rf"{words} (\d\.\d+)", output)[-1]) for words in ("entropy,", "held-out loss"))
    assert loss < entropy / 2
    assert "held out" in Path("rwkv7-run/loss.svg").read_text()
    assert len(Path("rwkv7-run/loss.csv").read_text().splitlines()) == 102

    options = "--prompt", "a bad cab", "--temperature", "0", "--max-new-tokens", "16"
    assert command("generate", "rwkv7-run/model.pth", *options) == (0, "a bad cab, a café; a bad\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_broken_run_ends_as_an_unbroken_one(command, monkeypatch, request, number):
    assert command("train", *TINY, "--out", "unbroken")[0] == 0
    if number != signal.SIGKILL and signal.getsignal(number) == signal.SIG_IGN:  # as under nohup
        request.addfinalizer(lambda: signal.signal(number, signal.SIG_IGN))
        signal.signal(number, signal.SIG_DFL)
    if number == signal.SIGKILL:
        with subprocess.Popen([sys.executable, "-um", "fla_book", "train", *TINY], stdout=subprocess.PIPE) as process:
            assert any(line.startswith(b"Step 20") for line in process.stdout)  # it is about to save
            process.kill()
    else:
        with monkeypatch.context() as patch:
            interrupt_at(patch, 13, lambda: os.kill(os.getpid(), number))
            code, output = command("train", *TINY)
        assert code == 130
        assert "Stopped and saved at step 14" in output

    code, output = command("train", "text.txt", "--save-every", "10")
    assert code == 0
    assert re.search(r"has taken [123]\d of its 30 steps", output)
    assert are_equal(weights_in("rwkv7-run"), weights_in("unbroken"))
    assert Path("rwkv7-run/loss.csv").read_text() == Path("unbroken/loss.csv").read_text()
    assert not list(Path("rwkv7-run").glob(".*.draft"))


def test_a_run_stored_in_format_1_goes_on(command):
    Path("rwkv7-run").mkdir()
    shutil.copy(FORMAT_1, "rwkv7-run/training.pt")
    stored = torch.load(FORMAT_1, weights_only=True)
    assert command("train", "text.txt")[0] == 0
    assert all(
        each.equal(stored["weights"][name]) for name, each in RWKV7.load("rwkv7-run/model.pth").named_parameters()
    )
    assert command("train", "text.txt", "--steps", "22")[0] == 0
    progress = run_folder.read_progress(Path("rwkv7-run"))
    assert progress.training[:20] == stored["training"]
    assert progress.held_out[22] < progress.held_out[20]
    assert {each["step"].item() for each in progress.optimiser["state"].values()} == {22}


@pytest.mark.parametrize(("patience", "saved"), [(math.inf, 3), (0.01, 0)], ids=["a double press", "a later press"])
def test_only_a_later_ctrl_c_ends_a_run_unsaved(command, monkeypatch, request, patience, saved):
    def press_twice():
        with mock.patch.object(os, "write") as write:
            signal.raise_signal(signal.SIGINT)
        write.assert_called_once_with(2, processes.STOPPING)
        time.sleep(0.02)
        signal.raise_signal(signal.SIGINT)

    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    monkeypatch.setattr(processes, "DOUBLE_PRESS_SECONDS", patience)
    interrupt_at(monkeypatch, 2, press_twice)
    assert command("train", *TINY)[0] == 130
    assert run_folder.read_progress(Path("rwkv7-run")).done == saved


def test_a_bad_slice_on_one_rank_spares_the_checkpoint(command):
    command("train", *TINY, "--steps", "2", "--no-kernels")
    before = contents_of("rwkv7-run")
    result = in_two_processes(Path(__file__).with_name("one_bad_rank.py"), "train", *TINY, "--shard")
    assert contents_of("rwkv7-run") == before
    assert "hold NaN or infinity at step 3" in result.stderr


def test_a_run_moves_between_torchrun_and_one_process(command, monkeypatch):
    assert command("train", *TINY, "--steps", "6", "--out", "alone", "--no-kernels")[0] == 0
    for folder, options in {"sharded": ["--shard"], "replicated": []}.items():
        with monkeypatch.context() as patch:
            interrupt_at(patch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
            assert command("train", *TINY, "--steps", "6", "--out", folder, "--no-kernels")[0] == 130
        result = in_two_processes("-m", "fla_book", "train", "text.txt", "--out", folder, *options)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("Step 6 of 6") == 1
        losses = [torch.tensor(run_folder.read_progress(Path(each)).training) for each in (folder, "alone")]
        lab.assert_close(*losses, tolerance=1e-4 if lab.DEVICE.type == "cpu" else 1e-2)
        assert are_equal(weights_in(folder), run_folder.read_progress(Path(folder)).best_weights)
        assert command("train", "text.txt", "--out", folder, "--steps", "7")[0] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["empty.txt"], "empty.txt is empty"),
        (["/missing.txt"], "No such file or directory: '/missing.txt'"),
        (
            ["text.txt", "--length", "500"],
            "too short, at 2,000 bytes: a tenth is held out, so --length 500 needs 5,010",
        ),
        ([*TINY, "--width", "40"], "--width is 40; expected a multiple of --head-size"),
        ([*TINY, "--lr", "nan"], "--lr is nan"),
        ([*TINY, "--out", "text.txt"], "text.txt is a file; expected a folder"),
        ([*TINY, "--shard"], "start it with `torchrun"),
        ([*TINY, "--out", "mine"], "mine has a model.pth, but no training.pt"),
    ],
)
def test_a_bad_start_is_explained(command, words, message):
    Path("empty.txt").touch()
    Path("mine").mkdir()
    Path("mine/model.pth").write_text("precious")
    assert message in command("train", *words)[0]
    assert Path("mine/model.pth").read_text() == "precious"


def test_a_run_is_never_resumed_as_another(command):
    command("train", *TINY, "--steps", "2")
    before = Path("rwkv7-run/training.pt").read_bytes()
    assert "began on another text" in command("train")[0]
    assert "began with --width 32, not 64" in command("train", "text.txt", "--width", "64")[0]
    assert "has already taken 2" in command("train", "text.txt", "--steps", "1")[0]
    with run_folder.claimed(Path("rwkv7-run")):
        assert "another run is training" in command("train", *TINY)[0]
    assert Path("rwkv7-run/training.pt").read_bytes() == before
    stored = torch.load("rwkv7-run/training.pt")
    del stored["weights"]["head.weight"]
    torch.save(stored, "rwkv7-run/training.pt")
    assert "it lacks head.weight" in command("train", *TINY)[0]
    Path("rwkv7-run/training.pt").write_bytes(before[:999])
    assert "training.pt is truncated" in command("train", *TINY)[0]


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_its_checkpoint(command, monkeypatch):
    monkeypatch.setattr(trainer, "share_of_peak", lambda step, steps: 1 if step < 12 else torch.inf)
    assert "try a lower --lr" in command("train", *TINY)[0]
    assert run_folder.read_progress(Path("rwkv7-run")).done == 10
    assert all(each.isfinite().all() for each in weights_in("rwkv7-run").values())


def test_a_closed_pipe_costs_no_work(command, monkeypatch):
    monkeypatch.setattr(trainer.console, "print", lambda text: sys.exit(1))  # which is what Rich does then
    assert command("train", *TINY, "--steps", "2")[0] == 0
    assert run_folder.read_progress(Path("rwkv7-run")).done == 2


def chain_of(tokens, vocab_size):
    """A model that follows each of these tokens with the next."""
    model = RWKV7(vocab_size, 16, 1, 16).requires_grad_(False)
    model.head.weight.zero_()
    for feature, (token, following) in enumerate(zip(tokens, tokens[1:], strict=False)):
        model.emb.weight[token, feature], model.head.weight[following, feature] = 1, 20
    return model


def test_world_checkpoints_use_the_rwkv_tokenizer_and_stop_at_token_0(command, monkeypatch):
    pytest.importorskip("rwkv")
    hello, world, halves_of_an_e_acute = 33155, 40213, [0xC3 + 1, 0xA9 + 1]
    chain_of([hello, world, *halves_of_an_e_acute, 0, world], 65536).bfloat16().save("world.pth")
    assert command("generate", "world.pth", "--prompt", "Hello") == (0, "Hello worldé\n")
    monkeypatch.setitem(sys.modules, "rwkv", None)
    assert "pip install rwkv" in command("generate", "world.pth")[0]


def test_generate_explains_a_checkpoint_that_it_cannot_use(command):
    chain_of([], 100).save("other.pth")
    assert "this model has 100 tokens" in command("generate", "other.pth")[0]
    assert "text.txt begins with b'a bad cab" in command("generate", "text.txt")[0]
    broken = chain_of([], 256)
    broken.ln_out.bias[0] = torch.nan
    broken.save("nan.pth")
    assert "ln_out.bias holds NaN" in command("generate", "nan.pth")[0]


def test_several_prompts_get_what_each_gets_alone(command):
    RWKV7(256, 16, 1, 16).save("model.pth")
    prompts, words = ["a long prompt", "", "é"], ["generate", "model.pth", "--seed", "3", "--max-new-tokens", "12"]
    alone = [command(*words, "--prompt", each)[1] for each in prompts]
    words += [f"--prompt={each}" for each in prompts]
    assert command(*words) == (0, "- - -\n".join(alone))
    records = [json.loads(line) for line in command(*words, "--jsonl")[1].splitlines()]
    assert [each["prompt"] for each in records] == prompts
    assert [f"{each['prompt']}{each['completion']}\n" for each in records] == alone


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ("--stop de", ["abc", "defgh"]),
        ("--stop e --stop cde", ["ab", "d"]),
        ("--stop a --stop fx", ["abcde", "defgh"]),
        ("--stop-token 100 --stop-token 103", ["abc", "def"]),
    ],
)
def test_an_answer_ends_just_before_its_stop(command, stops, expected):
    chain_of(b"abcdefghijk", 256).save("model.pth")
    words = "generate", "model.pth", "--prompt", "a", "--prompt", "d", "--max-new-tokens", "4", *stops.split()
    assert command(*words) == (0, "{}\n- - -\n{}\n".format(*expected))


def test_a_stop_that_cannot_be_met_is_refused(command):
    chain_of([], 256).save("model.pth")
    assert "--stop is empty" in command("generate", "model.pth", "--stop=")[0]
    assert "a stop token is 256" in command("generate", "model.pth", "--stop-token=256")[0]
