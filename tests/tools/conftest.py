"""Runs the command line in this process."""

import sys

import pytest

from fla_book.tools import cli


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fla-book", *words])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def beside_a_text(tmp_path, monkeypatch):
    """Works in a folder that holds only text.txt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("a bad cab, a café; " * 100, encoding="utf-8")
