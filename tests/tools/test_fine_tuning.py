"""`fla-book train --from`, as a user meets it."""

import dataclasses
import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from training_runs import QUICK, are_equal, contents_of, in_two_processes, interrupt_at, stored_in, terminate

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.block import randomised
from fla_book.ops.rwkv7.documents import count_targets, cut_documents, split_sequences
from fla_book.tools.language import corpora, results
from fla_book.tools.language.processes import Ranks
from fla_book.tools.language.settings import WITHOUT_KERNELS

TEXTS = ["a café", "a bad cab\u2028in a line\nand another", "cab " * 9, "a", "bad bad"] * 3
LINES = [json.dumps({"text": each, "id": 1}, ensure_ascii=False) for each in TEXTS]
SMALL = shlex.split("--batch 2 --length 16 --lr 0.01 --no-kernels")
TUNE = ["chats.jsonl", "--from", "base.pth", *SMALL, "--steps", "4", "--save-every", "2"]
KINDS = pytest.mark.parametrize("kind", [[], ["--state-only"]], ids=["weights", "state"])


@pytest.fixture(autouse=True)
def beside_a_checkpoint(beside_a_text):
    torch.manual_seed(0)
    randomised(RWKV7(256, 16, 2, 8, inner_widths=(4, 4, 4, 4, 24))).bfloat16().save("base.pth")
    Path("chats.jsonl").write_text("".join(f"{each}\n" for each in LINES), encoding="utf-8")


@pytest.fixture
def without_plots(monkeypatch):
    """They take most of a tiny run's time."""
    monkeypatch.setattr(results, "plot_losses", lambda *args, **options: SimpleNamespace(svg=""))


def sequences_seen(monkeypatch):
    seen, real = set(), corpora.packed_loss

    def watched(model, sequences):
        seen.update(tuple(each.tolist()) for each in sequences)
        return real(model, sequences)

    monkeypatch.setattr(corpora, "packed_loss", watched)
    return seen


@KINDS
@pytest.mark.usefixtures("without_plots")
def test_a_broken_run_ends_as_an_unbroken_one(command, monkeypatch, kind):
    before = Path("base.pth").read_bytes()
    assert command("train", *TUNE, *kind, "--out", "unbroken")[0] == 0
    for step, words in {0: [*TUNE, *kind], 2: [*TUNE, *kind, "--checkpointing"]}.items():
        with monkeypatch.context() as patch:
            interrupt_at(patch, step, terminate)
            assert command("train", *words)[0] == 130
    assert command("train", "chats.jsonl", "--no-kernels")[0] == 0
    resumed, unbroken = stored_in("rwkv7-run"), stored_in("unbroken")
    assert are_equal(resumed["weights"], unbroken["weights"])
    assert Path("rwkv7-run/loss.csv").read_text() == Path("unbroken/loss.csv").read_text()
    assert resumed["held_out"][4] < resumed["origin"]["held_out"]
    assert Path("base.pth").read_bytes() == before


def test_a_tuned_state_is_all_that_changes_and_is_used_from_its_folder(command):
    code, output = command("train", *TUNE, "--state-only", "--lr", "0.5", "--out", "style")
    assert code == 0
    assert contents_of("style").keys() == {"state.pth", "training.pt", "loss.csv", "loss.svg"}
    stored, model = stored_in("style"), RWKV7.load("base.pth", kernels=False)
    assert stored["weights"].keys() == {"time_state"}
    model.load_time_state("style/state.pth")
    held_out = split_sequences(cut_documents([torch.tensor(list(each.encode())) for each in TEXTS], 16))[1]
    loss = corpora.packed_loss(model, held_out).item()
    assert loss == pytest.approx(
        stored["held_out"][stored["best_step"]], rel=1e-5 if lab.DEVICE.type == "cpu" else 0.02
    )

    advised = shlex.split(output.partition("To use it: fla-book ")[2].splitlines()[0])
    options = "--prompt", "a", "--seed", "1", "--max-new-tokens", "20"
    model.save("merged.pth")
    assert command(*advised, *options) == command("generate", "merged.pth", *options)
    assert command(*advised, *options) != command("generate", "base.pth", *options)
    assert "holds only a tuned state; name its model too" in command("generate", "style")[0]

    Path("style/state.pth").write_bytes(b"")
    assert "state.pth was empty. It is written again" in command("train", "chats.jsonl", "--out", "style")[1]
    assert command("train", *TUNE, "--state", "style", "--steps", "1", "--out", "both")[0] == 0
    assert stored_in("both")["origin"]["held_out"] == pytest.approx(loss, rel=0.02)
    assert not RWKV7.load("both/model.pth").time_state.equal(model.time_state)


@pytest.mark.usefixtures("without_plots")
def test_a_world_model_learns_whole_documents_that_end_with_token_0(command, monkeypatch):
    pytest.importorskip("rwkv")
    hello, world, seen = 33155, 40213, sequences_seen(monkeypatch)
    RWKV7(65536, 8, 1, 8).save("world.pth")
    Path("a.jsonl").write_text('{"text": "Hello world"}\n{"text": ""}\n{"text": " world"}\n')
    Path("b.txt").write_text("Hello\n")
    Path("held out.txt").write_text("Hello world world\n")
    assert command("train", "a.jsonl", "b.txt", "held out.txt", "--from", "world.pth", *SMALL, "--steps", "1")[0] == 0
    assert seen == {(hello, world, 0), (world, 0), (hello, 0)}
    assert RWKV7.load("rwkv7-run/model.pth").vocab_size == 65536


@pytest.mark.usefixtures("without_plots")
@pytest.mark.parametrize(("name", "lines"), [("saved.jsonl", LINES), ("saved.txt", ["a bad cab,", "", "a café;"] * 3)])
def test_how_a_file_was_saved_changes_nothing(command, name, lines):
    clean = "\n".join(lines)
    for text in (clean + "\n", clean, clean + "\n \n", "\ufeff" + clean.replace("\n", "\r\n") + "\r\n\r\n"):
        Path(name).write_bytes(text.encode())
        assert command("train", name, *TUNE[1:], "--steps", "1")[0] == 0  # the later ones resume the first's run
    Path(name).write_bytes(clean.replace("cab", "cob").encode())
    assert "began on another text" in command("train", name)[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut sh', "bad.jsonl, line 3, is not JSON (Unterminated string"),
        (b'{"text": "a"},', "with no comma after it"),
        (b'[\n {"text": "a"}\n]', "no brackets around them all"),
        (b'["a"]', "bad.jsonl, line 3, holds a list"),
        (b'{"messages": []}', "bad.jsonl, line 3, has no \"text\" among its keys, ['messages']"),
        (b'{"text": null}', 'bad.jsonl, line 3, has a "text" that is not a string'),
        (b'{"text": "\\ud83d"}', "bad.jsonl, line 3, has '\\ud83d', which is only half of a character"),
        (b'{"text": "caf\xe9"}', "bad.jsonl is not UTF-8 text: line 3 has the byte 0xe9"),
        (b"", "bad.jsonl has only blank lines or empty texts"),
    ],
)
def test_a_bad_line_is_named_before_the_checkpoint_is_opened(command, line, message):
    Path("bad.jsonl").write_bytes(b'{"text": ""}\r\n\r\n' + line + b"\r\n")
    assert message in command("train", "chats.jsonl", "bad.jsonl", "--from", "missing.pth")[0]
    assert not Path("rwkv7-run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--from base.pth", "fine-tuning needs documents"),
        ("chats.jsonl --state-only", "--state-only needs --from"),
        ("chats.jsonl --state base.pth", "--state needs --from"),
        ("chats.jsonl --from missing.pth", "No such file"),
        ("chats.jsonl --from base.pth --state base.pth", "base.pth is not a tuned state"),
        ("chats.jsonl --from base.pth --width 32", "--width is 32, but the checkpoint has 16"),
        ("chats.jsonl --from base.pth --lr 0", "--lr is 0.0"),
        ("text.txt --from base.pth --length 4000", "the text is too short"),
    ],
)
def test_a_bad_start_is_explained_and_leaves_no_folder(command, words, message):
    assert message in command("train", *words.split())[0]
    assert not Path("rwkv7-run").exists()


@pytest.mark.usefixtures("without_plots")
def test_a_run_never_writes_over_what_it_starts_from(command):
    command("train", *QUICK)
    before = contents_of("rwkv7-run")
    Path("link.pth").symlink_to("rwkv7-run/model.pth")
    for source in ("rwkv7-run", "rwkv7-run/model.pth", "link.pth"):
        assert "which it starts from; choose another --out" in command("train", "chats.jsonl", "--from", source)[0]
    assert "began with no --from" in command("train", *TUNE)[0]
    assert command("train", "chats.jsonl", "--from", "rwkv7-run", *SMALL, "--steps", "1", "--out", "next")[0] == 0
    assert contents_of("rwkv7-run") == before

    Path("hub").mkdir()
    shutil.copy("base.pth", "hub/pytorch_model.bin")
    assert "which it starts from" in command("train", "chats.jsonl", "--from", "hub", "--out", "hub")[0]
    assert [each.name for each in Path("hub").iterdir()] == ["pytorch_model.bin"]
    for words in (["chats.jsonl", "--from", "hub/pytorch_model.bin"], TUNE, QUICK):
        assert "has a pytorch_model.bin, but no training.pt" in command("train", *words, "--out", "hub")[0]
    assert contents_of("hub").keys() == {"pytorch_model.bin"}


@pytest.mark.usefixtures("without_plots")
def test_a_run_goes_on_only_from_its_own_checkpoint_which_may_move(command):
    assert command("train", *TUNE, "--state-only", "--steps", "1")[0] == 0
    before = contents_of("rwkv7-run")
    assert "began with --state-only" in command("train", *TUNE)[0]
    Path("base.pth").rename("moved.pth")
    assert "if that has moved, name it with --from, and add --state-only" in command("train", "chats.jsonl")[0]
    RWKV7(256, 16, 2, 8, inner_widths=(4, 4, 4, 4, 24)).save("base.pth")
    assert "began from other weights" in command("train", "chats.jsonl", "--steps", "2")[0]
    assert contents_of("rwkv7-run") == before
    assert command("train", "chats.jsonl", "--from", "moved.pth", "--state-only", "--steps", "2")[0] == 0
    assert command("train", "chats.jsonl")[0] == 0


@pytest.mark.usefixtures("without_plots")
def test_a_run_that_died_before_its_first_save_is_still_one_from_its_checkpoint(command, monkeypatch):
    def run_out_of_memory():
        raise MemoryError

    assert command("train", *TUNE, "--out", "unbroken")[0] == 0
    with monkeypatch.context() as patch:
        interrupt_at(patch, 1, run_out_of_memory)
        assert "out of memory" in command("train", *TUNE, "--batch", "4")[0]
        assert "out of memory" in command("train", *TUNE)[0]  # no step is saved, so the settings may yet change
    assert "began on another text" in command("train")[0]
    assert command("train", "chats.jsonl", "--no-kernels")[0] == 0
    assert are_equal(stored_in("rwkv7-run")["weights"], stored_in("unbroken")["weights"])


@pytest.mark.usefixtures("without_plots")
def test_the_best_model_of_a_short_text_is_kept_by_default(command):
    Path("few.jsonl").write_text('{"text": "abcdabcd"}\n{"text": "abcabcdd"}\n{"text": "xyz zyx!"}\n')
    assert "The files hold 3 documents." in command("train", "few.jsonl", "--from", "base.pth", *SMALL, "--lr=0.03")[1]
    stored = stored_in("rwkv7-run")
    assert list(stored["held_out"]) == [5, 10, 15, 20]
    assert stored["held_out"][stored["best_step"]] < stored["held_out"][20]


@pytest.mark.usefixtures("without_plots")
def test_jsonl_files_may_have_been_joined_with_their_byte_order_marks(command):
    Path("joined.jsonl").write_bytes(b"".join(f"{each}\r\n".encode("utf-8-sig") for each in ["", *LINES, ""]))
    for name in ("chats.jsonl", "joined.jsonl"):  # the second resumes the first's run
        assert command("train", name, *TUNE[1:], "--steps", "1")[0] == 0


def test_the_ranks_unequal_shares_add_up_to_the_step():
    model, sequences = RWKV7.load("base.pth", kernels=False), torch.randint(256, (40,)).split([3, 9, 7, 2, 11, 8])
    corpus = corpora.Documents(6, sequences, sequences, dataclasses.replace(WITHOUT_KERNELS, batch=2, length=10))
    counts = [count_targets(corpus.epochs.starting_within(start, start + 10)) for start in (20, 30)]
    ranks = [SimpleNamespace(rank=rank, count=2, mean=lambda _: [sum(counts) / 2]) for rank in range(2)]
    assert counts[0] != counts[1]
    lab.assert_close(sum(corpus.loss(model, 1, each) for each in ranks) / 2, corpus.loss(model, 1, Ranks(lab.DEVICE)))


@pytest.mark.exhaustive
def test_two_processes_with_unequal_shares_tune_a_sharded_state_as_one_does(command, monkeypatch):
    assert command("train", *TUNE, "--state-only", "--out", "alone")[0] == 0
    with monkeypatch.context() as patch:
        interrupt_at(patch, 0, terminate)
        assert command("train", *TUNE, "--state-only")[0] == 130
    result = in_two_processes("-m", "fla_book", "train", "chats.jsonl", "--shard")
    assert result.returncode == 0, result.stderr
    shared, alone, tolerance = stored_in("rwkv7-run"), stored_in("alone"), 1e-4 if lab.DEVICE.type == "cpu" else 0.05
    assert shared["training"] == pytest.approx(alone["training"], rel=tolerance)
    assert shared["held_out"] == pytest.approx(alone["held_out"], rel=tolerance)
    if lab.DEVICE.type == "cpu":
        lab.assert_close(*(each["weights"]["time_state"].flatten() for each in (shared, alone)), tolerance=1e-3)


@pytest.mark.usefixtures("without_plots")
def test_jsonl_under_another_name_gives_the_same_documents(command):
    Path("chats.jsonl.txt").write_bytes(Path("chats.jsonl").read_text(encoding="utf-8").encode("utf-8-sig"))
    assert "15 documents" in command("train", "chats.jsonl.txt", *TUNE[1:], "--steps", "1")[1]
    assert command("train", "chats.jsonl")[0] == 0
    assert "rwkv7-run has no state.pth" in command("generate", "base.pth", "--state", "rwkv7-run")[0]
