"""What a run's folder keeps: the best model, only sound weights, and runs in the first format."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from training_runs import QUICK, SIZES, are_equal, contents_of, interrupt_at, stored_in, terminate, weights_in

from fla_book import RWKV7
from fla_book.tools.language import corpora, trainer

pytestmark = pytest.mark.usefixtures("beside_a_text")

# Stopped at step 5 of 8, on text.txt in cp1252, with --save-every 2.
FORMAT_1_RUN = Path(__file__).with_name("run_format_1")
UNBROKEN_LOSSES = [5.403708, 5.409803, 5.402347]  # of the last three steps, from the same code with no stop
FORMAT_1_BOOK_SHA256 = "c1b8aefcd66d56ea30e9fa60164a01183ad9c7d6b33478ea8b67ac9327e30ac4"


def test_the_best_model_is_kept_through_a_break(command, monkeypatch):
    # The held-out tenth has the same bytes in another order, so its loss falls and then rises.
    Path("text.txt").write_text("abcd" * 225 + "dcba" * 25)
    words = "train", "text.txt", *SIZES, "--lr", "0.1", "--steps", "24", "--save-every", "4"
    seen = []
    with monkeypatch.context() as patch:
        real = corpora.held_out_loss

        def watched(model, *rest):
            seen.append((real(model, *rest), {name: each.cpu().clone() for name, each in model.state_dict().items()}))
            return seen[-1][0]

        patch.setattr(corpora, "held_out_loss", watched)
        code, output = command(*words, "--out", "unbroken")
    lowest = min(range(len(seen)), key=lambda index: seen[index][0])
    best_step = 4 * (lowest + 1)
    assert code == 0
    assert best_step < 18
    assert are_equal(weights_in("unbroken"), seen[lowest][1])
    assert f"that of step {best_step}," in output
    assert "Try more text. More steps will not help." in output

    with monkeypatch.context() as patch:
        interrupt_at(patch, 17, terminate)
        assert command(*words)[0] == 130
    assert are_equal(weights_in("rwkv7-run"), seen[lowest][1])
    assert command("train", "text.txt", "--no-kernels")[0] == 0
    resumed, unbroken = stored_in("rwkv7-run"), stored_in("unbroken")
    assert (resumed["held_out"], resumed["best_step"]) == (unbroken["held_out"], best_step)
    assert are_equal(resumed["weights"], seen[-1][1])
    assert are_equal(weights_in("rwkv7-run"), seen[lowest][1])


@pytest.mark.parametrize(
    ("training", "held_out", "expected"),
    [
        ((2.0, 0.5), (2.56, 3.43), "rose after step 10, as the model learned its text by heart. Try more text"),
        ((1.0, 0.5), (1.5, 1.8), "rose after step 10, as the model learned its text by heart. Try more text"),
        ((2.0, 3.0), (2.1, 3.1), "Both losses rose after step 10. Try a lower --lr"),
        ((2.0, 0.5), (3.5, 3.4), "does far better on the text that it has seen. Try more text"),
        ((4.0, 3.0), (4.1, 3.1), "Try more --steps"),
        ((1.6, 1.4), (1.5, 1.51), None),
    ],
)
def test_the_advice_follows_the_losses(training, held_out, expected):
    from fla_book.tools.language.advice import Baseline, advice

    baseline = Baseline("bigram entropy", 2.4)
    given = advice([training[0]] * 10 + [training[1]] * 10, {10: held_out[0], 20: held_out[1]}, baseline)
    assert expected in given if expected else given is None
    assert ("has not beaten the bigram entropy" in str(given)) == (min(held_out) >= baseline.loss)


def test_a_run_can_be_ended_where_it_stopped(command, monkeypatch):
    interrupt_at(monkeypatch, 0, terminate)
    assert command("train", *QUICK)[0] == 130
    code, output = command("train", "text.txt", "--steps", "1")
    assert code == 0
    assert "that of step 1," in output


def infinite_gradient(model, optimiser):
    next(model.parameters()).register_hook(lambda gradient: gradient + torch.inf)


def infinite_average(model, optimiser):
    next(iter(optimiser.state.values()))["exp_avg_sq"].fill_(torch.inf)  # no weight shows it, and no loss


@pytest.mark.parametrize("spoil", [infinite_gradient, infinite_average])
@pytest.mark.parametrize("stop", [terminate, lambda: None], ids=["on a signal", "at the end"])
def test_a_bad_step_spares_the_checkpoint(command, monkeypatch, spoil, stop):
    def bad_step(model, optimiser, *rest):
        spoil(model, optimiser)
        stop()
        return real(model, optimiser, *rest)

    command("train", *QUICK)
    before, real = contents_of("rwkv7-run"), trainer.train_step
    monkeypatch.setattr(trainer, "train_step", bad_step)
    code, _ = command("train", "text.txt", "--no-kernels", "--steps", "9" if stop is terminate else "3")
    assert contents_of("rwkv7-run") == before
    assert "at step 3. The run stays as it was saved at step 2" in code


def test_stored_weights_that_are_not_finite_are_named(command):
    command("train", *QUICK)
    stored = stored_in("rwkv7-run")
    stored["weights"]["head.weight"][0, 0] = torch.nan
    torch.save(stored, "rwkv7-run/training.pt")
    assert "training.pt: it holds NaN" in str(command("train", *QUICK)[0])


def test_damaged_results_are_written_again(command):
    def with_a_changed_byte(content):
        middle = len(content) // 2
        return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]

    command("train", *QUICK)
    sound, results = (
        contents_of("rwkv7-run"),
        [Path("rwkv7-run", each) for each in ("model.pth", "loss.csv", "loss.svg")],
    )
    weights = weights_in("rwkv7-run")
    assert "written again" not in command("train", *QUICK)[1]
    for damage in (lambda content: b"", lambda content: content[:40], with_a_changed_byte, None):
        for path in results:
            path.write_bytes(damage(sound[path.name])) if damage else path.unlink()
        assert "Run the same `fla-book train` again" in command("generate", "rwkv7-run")[0]
        code, output = command("train", *QUICK)
        assert (code, output.count("written again from training.pt")) == (0, 3)
        assert are_equal(weights_in("rwkv7-run"), weights)
        assert all(contents_of("rwkv7-run")[name] == sound[name] for name in ("loss.csv", "loss.svg", "training.pt"))
    assert Path("rwkv7-run/model.old1.pth").read_bytes() == sound["model.pth"][:40]
    assert Path("rwkv7-run/loss.old2.csv").read_bytes() == with_a_changed_byte(sound["loss.csv"])


def test_a_model_that_was_tuned_further_is_never_overwritten(command):
    command("train", *QUICK)
    tuned = RWKV7.load("rwkv7-run/model.pth").requires_grad_(False)
    tuned.head.weight += 1
    tuned.save("rwkv7-run/model.pth")
    assert "is not this run's model, and is left alone" in command("train", *QUICK)[1]
    assert are_equal(weights_in("rwkv7-run"), tuned.state_dict())
    assert "is kept as model.old1.pth" in command("train", *QUICK, "--steps", "3")[1]
    assert are_equal(RWKV7.load("rwkv7-run/model.old1.pth").state_dict(), tuned.state_dict())
    assert are_equal(weights_in("rwkv7-run"), stored_in("rwkv7-run")["best_weights"])


def test_a_runs_model_has_the_entries_that_save_writes(command):
    command("train", *QUICK)
    RWKV7.load("rwkv7-run/model.pth").save("saved.pth")
    assert torch.load("rwkv7-run/model.pth").keys() == torch.load("saved.pth").keys()
    assert "training.pt is for resuming" in command("generate", "rwkv7-run/training.pt")[0]


def test_a_run_in_format_2_goes_on(command):
    command("train", *QUICK, "--steps", "1")
    stored = stored_in("rwkv7-run")
    del stored["origin"]
    torch.save(stored | {"format": 2}, "rwkv7-run/training.pt")
    assert "has taken 1 of its 2 steps" in command("train", *QUICK)[1]


@pytest.fixture
def format_1_run(beside_a_text):
    shutil.copytree(FORMAT_1_RUN, "rwkv7-run")
    Path("text.txt").write_text(Path("text.txt").read_text(encoding="utf-8"), encoding="cp1252")


@pytest.mark.usefixtures("format_1_run")
def test_a_run_in_format_1_generates_and_resumes_though_its_text_is_not_utf_8(command):
    assert command("generate", "rwkv7-run", "--max-new-tokens", "2")[0] == 0
    assert command("train", "text.txt", "--no-kernels")[0] == 0
    stored = stored_in("rwkv7-run")
    assert stored["training"][:5] == stored_in(FORMAT_1_RUN)["training"]
    tolerance = 1e-2 if torch.cuda.is_available() else 1e-4
    assert stored["training"][5:] == pytest.approx(UNBROKEN_LOSSES, abs=tolerance)
    assert command("train", "text.txt", "--no-kernels", "--steps", "9")[0] == 0
    assert contents_of("rwkv7-run").keys() == contents_of(FORMAT_1_RUN).keys()


@pytest.mark.usefixtures("format_1_run")
def test_the_model_of_a_run_in_format_1_is_not_replaced_by_a_worse_one(command, monkeypatch):
    rising = itertools.count(6.0)
    monkeypatch.setattr(corpora, "held_out_loss", lambda *args: next(rising))
    assert command("train", "text.txt", "--no-kernels")[0] == 0
    assert are_equal(weights_in("rwkv7-run"), weights_in(FORMAT_1_RUN))


@pytest.mark.usefixtures("format_1_run")
def test_a_run_in_format_1_on_the_book_goes_on_with_todays_chapters(command):
    torch.save(stored_in("rwkv7-run") | {"text_sha256": FORMAT_1_BOOK_SHA256}, "rwkv7-run/training.pt")
    code, output = command("train", "--no-kernels")
    assert code == 0
    assert "It began on an earlier edition of the book" in output
    assert stored_in("rwkv7-run")["training"][:5] == stored_in(FORMAT_1_RUN)["training"]
    code, output = command("train", "--no-kernels", "--steps", "9")
    assert code == 0
    assert "earlier edition" not in output
