"""The command line, as a user meets it."""

import errno
import resource
import shutil
import subprocess
import sys

import pytest

from fla_book.lab import timing
from fla_book.lab.files import checkout
from fla_book.ops.layers import squared_relu
from fla_book.tools import cli, errors, extraction, jupyter
from fla_book.tools.chapters import Chapter, chapters_folder, find_chapters


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(timing, "obstacle", lambda: "there is no GPU here")


def test_help_lists_every_command(command):
    code, output = command("--help")
    assert code == 0
    assert all(
        f"  {name} " in output for name in ("lab", "run", "extract", "site", "check", "bench", "train", "generate")
    )


def test_check_goes_on_after_a_failure_and_says_so(command, monkeypatch):
    assert command("check", "squared_relu")[0] == 0
    monkeypatch.setattr(squared_relu, "squared_relu_backward", lambda x, dy, block: dy)
    code, output = command("check", "squared_relu")
    assert code == 1
    assert "FAILED squared_relu_passes_gradcheck()" in output
    assert "ok squared_relu_keeps_nan" in output


def test_check_warns_that_it_does_not_see_a_chapters_edits(command, monkeypatch):
    assert "differ" not in command("check", "keeps_nan")[1]
    text = Chapter.text
    monkeypatch.setattr(Chapter, "text", lambda chapter: text(chapter).replace("BLOCK = 2048", "BLOCK = 64"))
    assert "The chapters differ from ops/layers/squared_relu.py." in command("check", "keeps_nan")[1]


def test_bench_without_a_gpu_shows_the_record(command, no_gpu):
    code, output = command("bench", "chunk_local_cumsum")
    assert code == 0
    assert "Nothing is timed, because there is no GPU here" in output
    assert "(local_cumsum_speed)" in output
    assert "(pack_speed)" not in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "nonsense"], "no check matches 'nonsense'; there are squared_relu_"),
        (["bench", "nonsense"], "no benchmark matches 'nonsense'"),
        (["bench", "--record"], "cannot record: there is no GPU here"),
        (["run", sys.executable], f"{sys.executable} is not a notebook"),
        (["run", "99"], "no chapter or file is called '99'; there are 1.1 start_here"),
    ],
)
def test_errors_are_one_line(command, no_gpu, words, message):
    code, _ = command(*words)
    assert code.startswith(f"fla-book: {message}")
    assert "\n" not in code


def test_a_missing_package_comes_with_its_remedy():
    with pytest.raises(errors.ToolError, match="needs no_such_package: install fla_book with its `notebooks` extra"):
        errors.require_packages("torch", "no_such_package")


def test_copying_chapters_never_overwrites(tmp_path):
    assert jupyter.copy_chapters(tmp_path) == []
    (tmp_path / "1_triton/01_start_here.py").write_text("my notes")
    (tmp_path / "jupytext.toml").unlink()
    assert jupyter.copy_chapters(tmp_path) == ["1_triton/01_start_here.py"]
    assert (tmp_path / "1_triton/01_start_here.py").read_text() == "my notes"
    assert (tmp_path / "jupytext.toml").read_bytes() == (chapters_folder() / "jupytext.toml").read_bytes()


def test_copies_from_an_edition_without_parts_are_left_alone(tmp_path):
    (tmp_path / "01_start_here.py").write_text("my notes")
    assert jupyter.copy_chapters(tmp_path) == []
    assert (tmp_path / "01_start_here.py").read_text() == "my notes"
    assert (tmp_path / "1_triton/01_start_here.py").is_file()


def test_a_number_names_a_chapter_or_a_whole_part():
    assert [each.address for each in find_chapters("1.2")] == ["1_triton/02_packed_sequences"]
    assert len(find_chapters("5.1")) == 1  # and not 5.10 too
    assert [each.path for each in find_chapters("3")] == sorted(chapters_folder().glob("3_*/*.py"))


def test_a_full_disk_leaves_no_half_chapter_to_pass_for_the_readers(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
            jupyter.copy_chapters(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert jupyter.copy_chapters(tmp_path) == []


def test_extract_deletes_only_modules_that_it_wrote(command, monkeypatch, tmp_path):
    monkeypatch.setattr(cli, "require_checkout", lambda *packages: tmp_path)
    monkeypatch.setattr(extraction, "extract", lambda folder: {})
    ops = tmp_path / "fla_book/ops"
    ops.mkdir(parents=True)
    (ops / "mine.py").write_text("my_kernel = 1")
    (ops / "renamed.py").write_text(f"{extraction.MARK}chapters/1_triton/99_renamed.py")
    assert "mine.py is from no chapter" in str(command("extract")[0])
    (ops / "mine.py").rename(tmp_path / "mine.py")
    assert command("extract")[0] == 0
    assert not list(ops.iterdir())


def test_extract_repairs_a_broken_package_but_not_from_a_broken_chapter(tmp_path):
    for folder in ("fla_book", "chapters"):
        shutil.copytree(checkout() / folder, tmp_path / folder)
    shutil.copy(checkout() / "mkdocs.yml", tmp_path)
    module, chapter = tmp_path / "fla_book/ops/layers/squared_relu.py", tmp_path / "chapters/6_models/99_last.py"
    module.write_text("not Python at all")

    def extract(*options):
        words = [sys.executable, "-m", "fla_book", "extract", *options]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stderr

    other_program = [sys.executable, "-c", "import fla_book", "extract"]
    assert "SyntaxError" in subprocess.run(other_program, cwd=tmp_path, capture_output=True, text=True).stderr
    assert extract("--check").startswith("fla-book: stale or edited: ops/layers/squared_relu.py;")
    chapter.write_text('# %% tags=["opps"]\nx = 1\n')
    assert extract().startswith("fla-book: 99_last.py:1: unknown tag 'opps'")
    assert module.read_text() == "not Python at all"
    chapter.unlink()
    assert extract() == ""
    assert module.read_bytes() == (checkout() / "fla_book/ops/layers/squared_relu.py").read_bytes()
