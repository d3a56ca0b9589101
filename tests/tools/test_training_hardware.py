"""`fla-book train` and `fla-book generate` with too little memory, an old GPU, or no Triton."""

import os
import signal
import types
from pathlib import Path

import pytest
import torch
from training_runs import QUICK, contents_of

from fla_book import RWKV7
from fla_book.tools.language import trainer, writer

pytestmark = pytest.mark.usefixtures("beside_a_text")

CUDA = torch.device("cuda", 0)
ON_A_T4 = "This uses the PyTorch path in float32, on 1 × Tesla T4, because the Tesla T4 is an sm75 GPU"
QUICK_BY_DEFAULT = [each for each in QUICK if each != "--no-kernels"]


def allocate_too_much(*args, **options):
    torch.empty(2**60, dtype=torch.uint8)  # more than can be addressed, so no memory is touched


def pretend_gpu(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: name)
    monkeypatch.setattr(torch.version, "hip", None)


def test_a_model_that_cannot_fit_is_refused_before_it_is_made(command, monkeypatch):
    real, gigabytes = os.sysconf, {"SC_PHYS_PAGES": 16, "SC_PAGE_SIZE": 10**9}
    monkeypatch.setattr(os, "sysconf", lambda name: gigabytes.get(name) or real(name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(trainer, "RWKV7", lambda *args, **options: pytest.fail("this would fill the memory"))
    code, _ = command("train", "text.txt", "--width", "16384")
    assert code.startswith("fla-book: out of memory: training 6,")
    assert code.endswith("this machine has 16.0 GB; lower --width or --layers")


def test_running_out_of_main_memory_is_not_taken_for_damage(command, monkeypatch):
    command("train", *QUICK)
    before = contents_of("rwkv7-run")
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "train_step", allocate_too_much)
        assert command("train", *QUICK, "--steps", "3")[0].startswith("fla-book: out of memory; lower --batch")
    monkeypatch.setattr(torch, "load", allocate_too_much)
    assert command("train", *QUICK)[0].startswith("fla-book: out of memory;")
    assert command("generate", "rwkv7-run")[0].startswith("fla-book: out of memory;")
    assert contents_of("rwkv7-run") == before


@pytest.mark.parametrize(
    ("name", "capability", "kernels", "dtype", "line"),
    [
        ("Tesla T4", (7, 5), False, None, ON_A_T4),
        ("A100", (8, 0), True, torch.bfloat16, "This uses the Triton kernels in bfloat16, on 1 × A100."),
    ],
)
def test_the_way_follows_the_gpu(monkeypatch, name, capability, kernels, dtype, line):
    from fla_book.tools.language import hardware

    pretend_gpu(monkeypatch, name, capability)
    assert hardware.choose_kernels(None, CUDA) == kernels
    assert hardware.way_taken(kernels, CUDA).startswith(line)
    monkeypatch.setattr(RWKV7, "load", lambda path, **options: types.SimpleNamespace(named_parameters=list, **options))
    loaded = writer.load_model(Path("model.pth"), CUDA)
    assert (loaded.kernels, loaded.dtype) == (kernels, dtype)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_a_step_asks_for_bfloat16_only_from_sm80_on(monkeypatch, capability, expected):
    from fla_book.ops.rwkv7.training import loss_on

    class SeemsOnAGpu(torch.Tensor):
        is_cuda, device = True, CUDA

    def autocast(device_type, dtype, enabled):
        asked.append(enabled)
        return torch.no_grad()

    asked, model = [], torch.nn.Linear(1, 1)
    model.forward = lambda tokens, targets: [0.0]
    pretend_gpu(monkeypatch, "a GPU", capability)
    monkeypatch.setattr(torch, "autocast", autocast)
    loss_on(model, torch.zeros(1, 2).as_subclass(SeemsOnAGpu))
    assert asked == [expected]


@pytest.mark.gpu
def test_a_gpu_before_sm80_trains_and_generates_in_float32(command, monkeypatch):
    pretend_gpu(monkeypatch, "Tesla T4", (7, 5))
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and not output.is_meta:
            seen.add((output.device.type, output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        code, output = command("train", *QUICK_BY_DEFAULT)
        assert code == 0
        assert output.startswith(ON_A_T4)
        assert command("generate", "rwkv7-run", "--max-new-tokens", "20")[0] == 0
    assert seen == {("cuda", torch.float32)}


def test_with_no_triton_the_kernels_are_refused_and_the_rest_works(command, monkeypatch):
    monkeypatch.setattr("fla_book.runtime.support.TRITON_OBSTACLE", "Triton is not installed")
    monkeypatch.delattr(signal, "SIGHUP")  # as on Windows
    assert command("train", *QUICK_BY_DEFAULT, "--kernels")[0].endswith("cannot use --kernels: Triton is not installed")
    code, output = command("train", *QUICK_BY_DEFAULT)
    assert code == 0
    assert "the PyTorch path" in output.splitlines()[0]
    assert command("generate", "rwkv7-run", "--max-new-tokens", "10")[0] == 0
