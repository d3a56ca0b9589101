"""Turns what was typed into a path, once. Every option and argument that is a path has one of these as its parser."""

import os
from pathlib import Path

import typer

from fla_book.runtime.drafts import StrPath, as_path


def path_to_read(typed: StrPath) -> Path:
    """Absolute, with `~` expanded. Links stay, since those of a pipe, such as /dev/stdin, lead to no real path."""
    if not os.fspath(typed):
        raise typer.BadParameter("it is empty; expected a path")
    return as_path(typed).absolute()


def path_to_write(typed: StrPath) -> Path:
    """Links are followed too, so that one which is moved during the work cannot turn it on another folder."""
    return Path(os.path.realpath(path_to_read(typed)))


def svg_to_write(typed: StrPath) -> Path:
    if not os.fspath(typed).lower().endswith(".svg"):
        raise typer.BadParameter(f"{typed} does not end in .svg, which is the format that is written")
    return path_to_write(typed)
