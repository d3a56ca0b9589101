"""The package is exactly what the chapters say, and a bad chapter leaves it alone."""

import errno
import os
from unittest import mock

import pytest

from fla_book.lab.files import PACKAGE
from fla_book.tools import extraction
from fla_book.tools.chapters import all_chapters, chapters_folder
from fla_book.tools.errors import ToolError

CHAPTER = """\
# %% [markdown]
# # Toy “title”

# %%
import math

import matplotlib
import torch

from fla_book import lab

scratch = 3

# %% tags=["ops"]
TWO = math.sqrt(4)  # why?


# %% tags=["api"]
def double(x):
    return TWO * x


# %% tags=["checks"]
@lab.check()
def doubles():
    assert double(torch.ones(1)) == 2
"""

JUPYTERS_HEADER = """\
# ---
# jupyter:
#   jupytext:
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: My environment
#     language: python
#     name: mine
#   language_info:
#     name: python
#     version: 3.13.1
# ---

"""


def extracted(folder, content):
    (folder / "01_toy.py").write_bytes(content if isinstance(content, bytes) else content.encode())
    return extraction.extract(folder)


def contents(package):
    return {path: path.read_bytes() for path in package.rglob("*") if path.is_file()}


def test_the_package_is_fresh():
    assert extraction.differences(PACKAGE, extraction.extract(chapters_folder())) == []


def test_modules_read_as_if_written_directly(tmp_path):
    modules = extracted(tmp_path, CHAPTER)
    assert modules["ops/toy.py"] == (
        "# Extracted from chapters/01_toy.py. Edit there, and run `fla-book extract`.\n"
        '"""Toy “title”: references, kernels and operators."""\n\n'
        "import math\n\nTWO = math.sqrt(4)  # why?\n\n\ndef double(x):\n    return TWO * x\n"
    )
    assert "import torch\n\nfrom fla_book import lab\nfrom fla_book.ops.toy import double\n" in modules["checks/toy.py"]
    assert modules["ops/_public.py"].endswith('from fla_book.ops.toy import double\n\n__all__ = ["double"]\n')


@pytest.mark.parametrize(
    "saved",
    [
        CHAPTER.replace("\n", "\r\n"),
        "\ufeff" + CHAPTER,
        "\ufeff" + (JUPYTERS_HEADER + CHAPTER).replace("\n", "\r\n"),
        CHAPTER.replace("# %% tags", '# %% editable=true slideshow={"slide_type": ""} tags'),
        CHAPTER.replace("# %%\n", '# %% id="api" tags=[]\n'),
        CHAPTER.replace("# %% tags", "#%% tags"),
        CHAPTER.rstrip(),
    ],
    ids=["CRLF", "BOM", "header", "cell metadata", "no tags", "tight marker", "no last newline"],
)
def test_other_ways_of_saving_extract_to_the_same_bytes(tmp_path, saved):
    assert extracted(tmp_path, saved) == extracted(tmp_path, CHAPTER)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["api"]', '["apy"]', ":18: unknown tag 'apy'"),
        ('["api"]', '["api"', ":18: cannot read the tags"),
        ('tags=["api"]', 'tag=["api"]', ":18: cannot read the tags"),
        ('tags=["api"]', 'tags="api"', ":18: cannot read the tags"),
        ('tags=["api"]', "api", ":18: cannot read the tags"),
        ('tags=["api"]', '[markdown] tags=["api"]', ":18: only a code cell"),
        ('["api"]', '["api", "checks"]', ":18: only a code cell takes a tag, and only one"),
        ("TWO * x", "TWO * * x", ":20: syntax error"),
        ("scratch = 3", "%time 3", ":12: syntax error: a chapter is plain Python"),
        pytest.param(CHAPTER, "", ":1: this chapter has no cells", id="empty"),
        ("scratch = 3", "return 3", ":12: syntax error"),
        ("TWO * x", "scratch * x", ":20: Undefined name `scratch`"),
        ("TWO * x", "lab.randn(1)", ":10: an ops or api cell uses fla_book.lab"),
        ("TWO * x", "matplotlib", ":7: an ops or api cell uses matplotlib"),
        ("import torch", "from fla_book.ops.toy import TWO", ":8: imports fla_book.ops.toy.TWO"),
        ("import torch", "from fla_book import double", ":8: imports fla_book.double"),
    ],
)
def test_a_bad_chapter_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(ToolError, match=f"^01_toy.py{message}"):
        extracted(tmp_path, CHAPTER.replace(old, new))


def test_triton_comes_from_the_runtime_which_can_do_without_it(tmp_path):
    chapter = CHAPTER.replace("import math", "import math, triton.language as tl").replace("TWO * x", "tl.exp(x)")
    module = extracted(tmp_path, chapter)["ops/toy.py"]
    assert "import math\n\nfrom fla_book.runtime.stand_ins import tl\n\nTWO" in module
    with pytest.raises(ToolError, match=r"uses triton\.language\.exp, which `import fla_book` must not need"):
        extracted(tmp_path, chapter.replace("import torch", "from triton.language import exp").replace("tl.exp", "exp"))


@pytest.mark.parametrize("line", ["import os; TWO = os.sep", "TWO = os.sep; import os", "import os\nTWO = os.sep"])
def test_an_import_in_a_tagged_cell_moves_up_alone(tmp_path, line):
    module = extracted(tmp_path, CHAPTER.replace("TWO = math.sqrt(4)  # why?", line))["ops/toy.py"]
    assert '"""\n\nimport os\n\nTWO = os.sep\n\n\ndef' in module


def test_another_encoding_is_named_with_its_line(tmp_path):
    with pytest.raises(ToolError, match="01_toy.py:2: this is not UTF-8"):
        extracted(tmp_path, CHAPTER.encode("cp1252"))


def test_stale_edited_and_left_over_modules_are_found_and_mended(tmp_path):
    package, modules = tmp_path / "package", extracted(tmp_path, CHAPTER)
    extraction.update(package, modules)
    before = contents(package)
    (package / "ops/toy.py").write_text(modules["ops/toy.py"] + "# edited\n")
    (package / "ops/gone.py").write_text("")
    (package / "checks/toy.py").unlink()
    assert extraction.update(package, modules) == ["checks/toy.py", "ops/gone.py", "ops/toy.py"]
    assert contents(package) == before


def test_a_full_disk_leaves_the_package_untouched(tmp_path, monkeypatch):
    package = tmp_path / "package"
    extraction.update(package, extracted(tmp_path, CHAPTER))
    before, changed = contents(package), extracted(tmp_path, CHAPTER.replace("double", "twice"))
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[None, OSError(errno.ENOSPC, "No space left on device")]))
    with pytest.raises(OSError, match="No space"):
        extraction.update(package, changed)
    assert contents(package) == before


@pytest.mark.parametrize("chapter", all_chapters(), ids=lambda chapter: chapter.name)
def test_saving_an_unchanged_chapter_changes_no_byte(chapter, tmp_path):
    from jupytext import TextFileContentsManager

    for path in (chapter.path, chapters_folder() / "jupytext.toml"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    manager = TextFileContentsManager(root_dir=str(tmp_path))
    model = manager.get(chapter.path.name, type="notebook")
    model["content"].metadata["language_info"] = {"name": "python", "version": "3.13.1"}
    manager.save(model, chapter.path.name)
    assert (tmp_path / chapter.path.name).read_bytes() == chapter.path.read_bytes()
