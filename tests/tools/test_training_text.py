"""The text of a run, as people really save it."""

import gzip
import hashlib
import os
from pathlib import Path

import pytest
from training_runs import QUICK, SIZES, are_equal, stored_in, weights_in

from fla_book.lab import files

pytestmark = pytest.mark.usefixtures("beside_a_text")

LINES = "a bad cab,\na café;\n" * 50
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n".encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES.encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xe9"),
        (LINES.encode("utf-16"), "not UTF-8 text: line 1 has the byte 0xff"),
        (LINES.replace("é", "e").encode("utf-16-le"), "not UTF-8 text: line 1 has the byte 0x00"),
        (LINES.replace("é", "e").encode("utf-16-be"), "not UTF-8 text: line 1 has the byte 0x00"),
        (gzip.compress(LINES.encode()), "not UTF-8 text: line 1 has the byte 0x8b"),
        (POINTER, "a Git LFS pointer"),
        ("".encode("utf-8-sig"), "empty"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "utf-16-be", "gzip", "git-lfs", "only a mark"],
)
def test_a_new_run_refuses_what_is_not_text(command, content, message):
    Path("second.txt").write_bytes(content)
    assert f"second.txt is {message}" in str(command("train", "second.txt", *QUICK)[0])
    assert not Path("rwkv7-run").exists()


def test_generate_names_a_git_lfs_pointer(command):
    Path("model.pth").write_bytes(POINTER)
    assert "model.pth is a Git LFS pointer" in command("generate", "model.pth")[0]


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(command):
    Path("clean.txt").write_bytes(LINES.encode())
    Path("notepad.txt").write_bytes(LINES.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("clean", "notepad"):
        assert command("train", f"{name}.txt", f"{name}.txt", *SIZES, "--steps", "2", "--out", name)[0] == 0
    assert are_equal(weights_in("notepad"), weights_in("clean"))
    assert command("train", "notepad.txt", "notepad.txt", "--steps", "3", "--out", "notepad")[0] == 0


def test_the_text_can_come_through_a_pipe(command):
    source, sink = os.pipe()
    os.write(sink, LINES.encode())
    os.close(sink)
    assert command("train", f"/dev/fd/{source}", *SIZES, "--steps", "1")[0] == 0
    os.close(source)
    assert stored_in("rwkv7-run")["text_sha256"] == hashlib.sha256(LINES.encode()).hexdigest()


def test_a_run_on_the_book_outlives_an_edit_of_a_chapter(command, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "chapters_folder", lambda: tmp_path)
    chapter = Path("1_part/01_first.py")
    chapter.parent.mkdir()
    chapter.write_text(LINES)
    assert command("train", *SIZES, "--steps", "1")[0] == 0
    chapter.write_text(LINES + "my notes")
    code, output = command("train", "--steps", "2")
    assert code == 0
    assert f"The text has {len(LINES.encode()):,} bytes" in output
