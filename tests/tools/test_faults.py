"""Planting faults: a weak check lets them survive, a good one catches them, and the kernels are left as they were."""

import sys

import pytest
import torch
import triton.language as tl

from fla_book import lab
from fla_book.lab.files import checkout
from fla_book.runtime import jit
from fla_book.tools import cli
from fla_book.tools.errors import ToolError
from fla_book.tools.faults import report, running, workers
from fla_book.tools.faults.finding import Kind, find_faults
from fla_book.tools.faults.functions import book_functions, functions_of
from fla_book.tools.faults.harmless import read_harmless, unmatched
from fla_book.tools.faults.running import Runner, Verdict
from fla_book.tools.faults.trial import Plan, try_function


@jit
def affine(x, b):
    return 2 * x + b


@jit
def affine_kernel(x_ptr, y_ptr, b, size, NEGATE: tl.constexpr):
    i = tl.arange(0, 8)
    y = affine(tl.load(x_ptr + i, mask=i < size), b)
    tl.store(y_ptr + i, -y if NEGATE else y, mask=i < size)


@jit
def count_kernel(y_ptr, size):
    done = 0
    while done < size:
        done += 1
    cursor = y_ptr
    tl.store(cursor + 0, done)


FUNCTIONS = functions_of(sys.modules[__name__])
AFFINE, AFFINE_KERNEL, COUNT_KERNEL = FUNCTIONS
DROP_B = "return {2 * x + b => 2 * x}"
STORE_ONE_MORE = "tl.store(y_ptr + i, -y if NEGATE else y, mask={i < size => i <= size})"


def affine_is_right(b, size):
    x, y = torch.randn(size), torch.zeros(size)
    affine_kernel[(1,)](x, y, b, size, False)
    lab.assert_close(y, 2 * x + b)


@lab.check()
def counts():
    y = torch.zeros(1, dtype=torch.int32)
    count_kernel[(1,)](y, 3)
    assert y.item() == 3


WEAK = lab.check(lab.case(b=0.0, size=8))(affine_is_right)
GOOD = lab.check(lab.case(b=0.5, size=5))(affine_is_right)
EVERY_FAULT = Plan(sample=None)


def verdicts(function, *checks, later=(), plan=EVERY_FAULT, harmless=()):
    runner = Runner(FUNCTIONS, {function.chapter: checks, "later": later})
    with runner.watching():
        return {each.change: each.verdict for each in try_function(runner, function, plan, harmless)}


@pytest.fixture(scope="module")
def book():
    return book_functions()


def test_a_weak_check_lets_faults_survive():
    assert verdicts(AFFINE, WEAK)[DROP_B] is Verdict.SURVIVED
    assert verdicts(AFFINE_KERNEL, WEAK)[STORE_ONE_MORE] is Verdict.SURVIVED


def test_a_good_check_catches_wrong_values_and_stray_accesses():
    assert set(verdicts(AFFINE, WEAK, GOOD).values()) == {Verdict.CAUGHT}
    assert verdicts(AFFINE_KERNEL, GOOD)[STORE_ONE_MORE] is Verdict.CAUGHT


def test_a_later_chapters_catch_is_told_apart():
    assert verdicts(AFFINE, WEAK, later=[GOOD])[DROP_B] is Verdict.CAUGHT_LATER
    assert verdicts(AFFINE, WEAK, later=[GOOD], plan=Plan(None, later_chapters=False))[DROP_B] is Verdict.SURVIVED


def test_the_kernel_is_restored_even_after_an_interruption():
    calls = []

    @lab.check()
    def interrupted():
        if calls:  # the first call is the one with no fault
            raise KeyboardInterrupt
        calls.append(affine_is_right(0.0, 8))

    before = [each.kernel.fn for each in FUNCTIONS]
    with pytest.raises(KeyboardInterrupt):
        verdicts(AFFINE, interrupted)
    assert [each.kernel.fn for each in FUNCTIONS] == before
    affine_is_right(0.5, 5)


def test_an_arm_that_no_case_takes_is_unreached():
    unreached = [change for change, verdict in verdicts(AFFINE_KERNEL, GOOD).items() if verdict is Verdict.UNREACHED]
    assert unreached == ["tl.store(y_ptr + i, {-y => y} if NEGATE else y, mask=i < size)"]


def test_endless_and_invalid_code_is_not_counted_as_caught():
    found = verdicts(COUNT_KERNEL, counts)
    assert found["{done += 1 => pass}"] is Verdict.ENDLESS
    assert found["tl.store({cursor + 0 => 0}, done)"] is Verdict.INVALID


def test_a_failed_gradcheck_is_not_taken_for_an_endless_loop(monkeypatch):
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            y = torch.zeros_like(x)
            affine_kernel[(1,)](x, y, 0.5, len(x), False)
            return y

        @staticmethod
        def backward(_, dy):
            return 2 * dy

    monkeypatch.setattr(running, "STEP_RATIO", 1)
    monkeypatch.setattr(running, "SPARE_STEPS", 0)
    gradcheck = lab.check()(lambda: lab.assert_gradcheck(lambda x: Affine.apply(x), x=torch.randn(8).double()))
    assert verdicts(AFFINE, gradcheck)["return {2 * x => x} + b"] is Verdict.CAUGHT


def test_a_check_that_fails_anyway_is_an_error():
    with pytest.raises(ToolError, match=r"affine_is_right\(b=0.5, size=9\) fails with no fault planted"):
        verdicts(AFFINE, lab.check(lab.case(b=0.5, size=9))(affine_is_right))


def test_a_sample_has_each_kind_and_follows_its_seed():
    def sample(seed):
        found = verdicts(AFFINE, GOOD, plan=Plan(sample=1, seed=seed))
        return tuple(change for change, verdict in found.items() if verdict is not Verdict.NOT_RUN)

    kinds = {fault.change: fault.kind for fault in find_faults(AFFINE)}
    assert sorted(kinds[change] for change in sample(0)) == sorted([Kind.TERM, Kind.FACTOR, Kind.SIGN])
    assert sample(0) == sample(0)
    assert len({sample(seed) for seed in range(5)}) > 1


def test_a_harmless_fault_is_planted_only_on_request():
    assert verdicts(AFFINE, GOOD, harmless=[DROP_B])[DROP_B] is Verdict.HARMLESS
    planting = Plan(None, plant_harmless=True)
    assert verdicts(AFFINE, WEAK, harmless=[DROP_B], plan=planting)[DROP_B] is Verdict.HARMLESS
    assert verdicts(AFFINE, GOOD, harmless=[DROP_B], plan=planting)[DROP_B] is Verdict.CAUGHT


def test_entries_that_match_no_code_are_found():
    harmless = {AFFINE.name: {DROP_B: "why", "return {x + b => x}": "why"}, "gone.kernel": {DROP_B: "why"}}
    assert unmatched(harmless, FUNCTIONS) == [(AFFINE.name, "return {x + b => x}"), ("gone.kernel", DROP_B)]


@pytest.mark.parametrize("text", ["[", '["a.b"]\n"change" = ""', '[a.b]\n"change" = "why"'])
def test_a_malformed_list_is_refused(tmp_path, text):
    (tmp_path / "list.toml").write_text(text)
    with pytest.raises(ToolError, match="list.toml: "):
        read_harmless(tmp_path / "list.toml")


def test_the_books_harmless_list_matches_its_code(book):
    assert unmatched(read_harmless(), book) == []


def test_every_function_of_the_book_has_faults_and_a_place_in_its_chapter(book):
    assert len(book) == sum(path.read_text().count("\n@jit") for path in checkout().glob("fla_book/ops/**/*.py"))
    for function in book:
        assert function.file.startswith("chapters/")
        assert (
            f"def {function.tree.name}("
            in (checkout() / function.file).read_text().split("\n")[function.tree.lineno - 1]
        )
        assert find_faults(function), function.name


def test_the_command_lists_survivors_and_fails(command, monkeypatch):
    def run(check, harmless, *words):
        monkeypatch.setattr(workers, "catalogue", lambda _: {AFFINE.chapter: [check]})
        monkeypatch.setattr(report, "read_harmless", lambda: {AFFINE.name: dict.fromkeys(harmless, "why")})
        return command("faults", *words)

    monkeypatch.setattr(cli, "warn_if_stale", lambda: None)
    monkeypatch.setattr(report, "book_functions", lambda: [AFFINE])
    code, output = run(WEAK, [], "affine")
    assert code == 1
    assert f"SURVIVED tools/test_faults.py:{AFFINE.tree.lineno + 1} in {AFFINE.name}, dropped term: {DROP_B}" in output
    assert run(GOOD, [DROP_B], "--all")[0] == 0
    assert "NOT HARMLESS" in run(GOOD, [DROP_B], "--harmless")[1]
    assert run(GOOD, ["return {x => -x}"])[0] == 1
    assert "no jit function matches 'nonsense'" in run(GOOD, [], "nonsense")[0]
