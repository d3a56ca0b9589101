"""With no Triton, or an untested one, all that needs no kernel works, and the rest says what to install."""

import json
import subprocess
import sys

import pytest

from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.catalogue import catalogue
from fla_book.lab.fingerprint import fingerprint

ADVICE = 'run `pip install torch "triton>=3.6,<3.10"`'
MISSING = "Triton is not installed"

NO_TRITON = "import sys; sys.modules['triton'] = None"  # Python's way of making an import fail
NEWER_TRITON = """
import sys, triton
triton.__version__ = "3.10.0"
sys.modules["triton.runtime._async_compile"] = None  # a private module that has moved
"""

LIBRARY = """
import contextlib, io, json, torch, fla_book

found = {}
model, tokens = fla_book.RWKV7(256, 16, 2, 8, kernels=False), torch.arange(12).view(1, 12)
model.loss(tokens, tokens + 1, torch.tensor([0, 5, 12])).backward()
model.save("model.pth")
loaded = fla_book.RWKV7.load("model.pth", kernels=False)
found["written"] = [each.generate(b"abc", 4, temperature=0).tolist() for each in (model, loaded)]
try:
    fla_book.RWKV7.load("model.pth").loss(tokens, tokens)
except ImportError as error:
    found["model"] = str(error)
"""

EVERYTHING_ELSE = """
from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.catalogue import catalogue, everything
from fla_book.lab.examples import Example, Sample
from fla_book.lab.fingerprint import fingerprint
from fla_book.tools.cli import main

found["operators"] = {}
for example in everything(Example):
    arguments = example.arguments(Sample([3, 4]))
    example.reference(**arguments)
    try:
        example.operator(**arguments)
        found["operators"][example.name] = "ran"
    except ImportError as error:
        found["operators"][example.name] = str(error)
found["fingerprints"] = [fingerprint(each.workload) for each in catalogue(Benchmark)["cross_entropy"]]

sys.modules["ruff"] = None  # or `check` and `bench` would first spend seconds on extraction
sys.modules["jupyterlab.labapp"] = None  # so that a `lab` which is not refused fails, and does not serve for ever
for command in COMMANDS:
    sys.argv = ["fla-book", *command.split()]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")):  # as a pipe is on Windows
        try:
            main()
        except SystemExit as end:
            found[command] = end.code
"""

WORKING = [
    "--help",
    "train --help",
    "train --steps 1 --width 16 --layers 1 --head-size 8 --batch 64 --length 64",
    "generate rwkv7-run --max-new-tokens 2",
    "bench mean_pooling",
]
REFUSED = ["check mean_pooling", "faults mean_pooling", "run 1", "lab --no-browser"]


def findings(folder, *parts):
    program = "\n".join([*parts, "print(json.dumps(found))"])
    result = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without_triton")
    return findings(folder, NO_TRITON, LIBRARY, f"COMMANDS = {WORKING + REFUSED}", EVERYTHING_ELSE)


def test_the_plain_model_trains_saves_loads_and_writes(found):
    before, after = found["written"]
    assert len(before) == 7
    assert before == after


def test_every_reference_runs_and_every_kernel_says_what_to_install(found):
    assert "chunk_rwkv7" in found["operators"]
    for name, message in (found["operators"] | {"RWKV7": found["model"]}).items():
        assert message.startswith(f"{MISSING}; {ADVICE}"), name


def test_the_recorded_measurements_do_not_look_stale(found):
    """These kernels read a global `tl.constexpr`, whose spelling is part of the fingerprint."""
    assert found["fingerprints"] == [fingerprint(each.workload) for each in catalogue(Benchmark)["cross_entropy"]]


@pytest.mark.parametrize("command", WORKING)
def test_a_command_that_needs_no_kernel_works(found, command):
    assert found[command] == 0


@pytest.mark.parametrize("command", REFUSED)
def test_a_command_that_needs_kernels_says_what_to_install(found, command):
    assert found[command] == f"fla-book: {MISSING}; {ADVICE}"


def test_an_untested_triton_is_left_alone(tmp_path):
    found = findings(tmp_path, NEWER_TRITON, LIBRARY)
    assert found["written"][0] == found["written"][1]
    assert found["model"].startswith(
        f"Triton 3.10.0 is installed, and the kernels are tested with 3.6 to 3.9; {ADVICE}"
    )
