"""Which Tritons and devices the kernels are used with, and what happens on the others."""

import importlib
import runpy
import sys
import tomllib
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

import fla_book
from fla_book.lab import checks
from fla_book.runtime import kernel_obstacle, matmuls, may_read, recorded_launches, support
from fla_book.runtime.ahead import specialise

T4 = "the Tesla T4 is an sm75 GPU, and the kernels are written for sm80 or later"


def pretend_gpu(monkeypatch, capability, hip=None):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Tesla T4")
    monkeypatch.setattr(torch.version, "hip", hip)


def imported_afresh(module):
    return runpy.run_path(module.__file__, run_name="afresh")


@pytest.mark.parametrize(
    ("version", "is_used"),
    [("3.5.1", False), ("3.6.0+git1a2b", True), ("3.9.2", True), ("3.10.0", False), ("4.0.0", False)],
)
def test_only_a_tested_triton_is_used_unless_asked(version, is_used, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.delenv("FLA_BOOK_ANY_TRITON", raising=False)
    refusal = f"Triton {version} is installed, and the kernels are tested with 3.6 to 3.9"
    assert imported_afresh(support)["TRITON_OBSTACLE"] == (None if is_used else refusal)
    monkeypatch.setenv("FLA_BOOK_ANY_TRITON", "1")
    assert imported_afresh(support)["TRITON_OBSTACLE"] is None


def test_a_triton_that_lacks_a_part_is_not_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.backends.nvidia.compiler", None)
    assert "cannot be used (import of triton.backends.nvidia" in imported_afresh(support)["TRITON_OBSTACLE"]


@pytest.mark.parametrize(
    ("platform", "hip", "advice"),
    [
        ("linux", None, 'pip install torch "triton>=3.6,<3.10"'),
        ("linux", "7.0", "a ROCm build of torch"),
        ("darwin", None, "only for Linux"),
        ("win32", None, "WSL"),
    ],
)
def test_the_advice_fits_the_machine(platform, hip, advice):
    with mock.patch.object(sys, "platform", platform), mock.patch.object(torch.version, "hip", hip):
        assert advice in support.triton_advice()


def test_only_an_extra_asks_for_triton_and_it_asks_for_the_tested_ones():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert [each for each in project["dependencies"] if "triton" in each] == []
    assert project["optional-dependencies"]["triton"] == [f"{support.TRITON_REQUIREMENT}; sys_platform == 'linux'"]


@pytest.mark.parametrize(
    ("capability", "hip", "obstacle"), [((7, 5), None, T4), ((8, 0), None, None), ((7, 5), "7.0", None)]
)
def test_only_nvidias_gpus_before_sm80_are_left_unused(capability, hip, obstacle, monkeypatch):
    pretend_gpu(monkeypatch, capability, hip)
    assert kernel_obstacle(torch.device("cuda")) == obstacle
    assert kernel_obstacle(torch.device("cpu")) is None
    assert imported_afresh(checks)["DEVICE"].type == ("cpu" if obstacle else "cuda")


def test_a_chapter_on_an_old_gpu_says_once_where_it_runs(monkeypatch, capsys):
    with monkeypatch.context() as patches:
        pretend_gpu(patches, (7, 5))
        lab = imported_afresh(checks)

    @lab["check"](lab["case"](), lab["full_size"]())
    def nothing():
        pass

    lab["run"](nothing)
    lab["run"](nothing)
    expected = [f"The kernels are interpreted on the CPU, because {T4}.", *["nothing: 1 passed, 1 left for a GPU"] * 2]
    assert capsys.readouterr().out.splitlines() == expected


def test_check_and_bench_on_an_old_gpu_say_why_it_is_unused(monkeypatch, capsys):
    timing, checking = map(importlib.import_module, ["fla_book.lab.timing", "fla_book.tools.checking"])
    pretend_gpu(monkeypatch, (7, 5))
    for name, value in imported_afresh(checks).items():
        if name in ("DEVICE", "GPU_OBSTACLE"):
            monkeypatch.setattr(checks, name, value)
    assert imported_afresh(timing)["obstacle"]() == T4
    imported_afresh(checking)["run_checks"]([])
    assert f"Checking on the CPU, interpreted, because {T4}\n" in capsys.readouterr().out


def test_compiling_for_an_old_gpu_goes_ahead_with_one_warning():
    with recorded_launches() as launches:
        fla_book.squared_relu(torch.empty(8, device="meta"))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for architecture in (80, 75, 75, 100):
            specialise(launches[0], GPUTarget("cuda", architecture, 32))
    (message,) = (str(each.message) for each in shown if "fla_book" in str(each.message))
    assert message.startswith("On this sm75 GPU, fla_book's kernels run untested")


@pytest.mark.parametrize(
    ("capability", "dtype", "given"),
    [
        ((7, 5), torch.bfloat16, torch.float32),
        ((7, 5), torch.float16, torch.float16),
        ((8, 0), torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_torch_is_not_asked_to_widen_bfloat16_on_an_old_gpu(capability, dtype, given, monkeypatch):
    pretend_gpu(monkeypatch, capability)
    monkeypatch.setattr(torch, "mm", mock.Mock())
    out = mock.Mock(torch.Tensor, is_meta=False, device=torch.device("cuda", 0), dtype=torch.float32)
    imported_afresh(matmuls)["multiply"](*torch.ones(2, 3, 3, dtype=dtype), out=out)
    assert [factor.dtype for factor in torch.mm.call_args.args] == [given, given]


def test_apples_gpu_has_references_but_no_kernels():
    assert kernel_obstacle(torch.device("mps")) == "the kernels do not run on mps"
    assert may_read(mock.Mock(torch.Tensor, is_cpu=False, is_cuda=False, is_meta=False))
    with FakeTensorMode():
        x = torch.empty(2, 5, 8, device="mps")
        fla_book.runtime.require_tensor("x", x, "B T D", device=x.device)
