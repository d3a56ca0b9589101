"""However a path is spelt, each command takes it to mean one place."""

from pathlib import Path

import pytest
from training_runs import QUICK, contents_of, interrupt_at

from fla_book import RWKV7
from fla_book.tools import benchmarking, cli, jupyter
from fla_book.tools.language import run_folder

pytestmark = pytest.mark.usefixtures("beside_a_text")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def test_a_run_is_found_under_every_spelling(command, home):
    assert command("train", *QUICK, "--out", str(home / "run"))[0] == 0
    before = contents_of(home / "run")
    (home / "other.txt").write_text("something else " * 100)
    Path("link").symlink_to(home / "run")
    for spelling in ("~/run", "~/run/", "home/run", "link", "link/../run", "missing/../home/run"):
        assert "began on another text" in str(command("train", "home/other.txt", *QUICK[1:], f"--out={spelling}")[0])
        with run_folder.claimed(home / "run"):
            assert "another run is training" in command("train", *QUICK, f"--out={spelling}")[0]
    assert "began on another text" in command("train", "~/other.txt", "--out=link")[0]
    assert command("generate", "~/run", "--max-new-tokens", "1")[0] == 0
    assert contents_of(home / "run") == before
    assert sorted(path.name for path in Path().iterdir()) == ["home", "link", "text.txt"]


def test_a_run_stays_in_its_folder_when_the_link_to_it_is_moved(command, monkeypatch):
    def move_link():
        Path("latest").unlink()
        Path("latest").symlink_to("second")

    Path("second").mkdir()
    Path("latest").symlink_to("first")
    interrupt_at(monkeypatch, 1, move_link)
    assert command("train", *QUICK, "--out", "latest")[0] == 0
    assert "model.pth" in contents_of("first")
    assert contents_of("second") == {}


def test_an_empty_path_is_not_the_current_folder(command):
    assert command("train", *QUICK, "--out=")[0] == 2
    assert not Path("model.pth").exists()


@pytest.mark.parametrize("name", ["./~/model.pth", "~no such user.pth"])
def test_a_tilde_that_a_shell_would_leave_is_left(name, home):
    RWKV7(256, 16, 1, 16).save(name)
    assert Path(name).is_file()
    assert contents_of(home) == {}


def test_lab_and_run_find_the_home_folder(command, monkeypatch, home):
    opened = []
    monkeypatch.setattr(cli, "require_packages", lambda *packages: None)
    monkeypatch.setattr(jupyter, "open_lab", lambda folder, **options: opened.append(folder))
    monkeypatch.setattr(cli, "execute", lambda chapter, on_progress: opened.append(chapter.path))
    assert command("lab", "--folder=~/book")[0] == 0
    assert command("run", "~/book/1_triton/01_start_here.py")[0] == 0
    assert opened == [home / "book", home / "book/1_triton/01_start_here.py"]


def test_a_plot_replaces_only_a_picture(command, monkeypatch, home):
    timed = []
    monkeypatch.setattr(benchmarking, "run_benchmarks", lambda chosen, record: timed.append(chosen))
    monkeypatch.setattr(cli, "warn_if_stale", lambda: None)
    before = Path("text.txt").read_bytes()
    assert command("bench", "--plot", "text.txt")[0] == 2  # as when a NAME follows the option
    assert Path("text.txt").read_bytes() == before
    assert not timed
    assert command("bench", "--plot=~/speed.svg")[0] == 0
    assert "<svg" in (home / "speed.svg").read_text()
