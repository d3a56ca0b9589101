"""Learns which cases reach which lines, and runs those cases against a fault until one fails."""

import contextlib
import dataclasses
import enum
import functools
import math
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence

from torch.autograd.gradcheck import GradcheckError

from fla_book.lab.checks import Case, Check
from fla_book.runtime import kernel
from fla_book.tools.errors import ToolError
from fla_book.tools.faults.finding import Fault
from fla_book.tools.faults.functions import Function
from fla_book.tools.faults.planting import Place, planted

# With a fault, a case may run this many times as many statements as without, and this many more.
STEP_RATIO, SPARE_STEPS = 5, 1000
# Once gradcheck has failed, it works out the whole Jacobian in this function, only to word its message.
GRADCHECK_POST_MORTEM = "_run_slow_mode_and_get_error"


class Verdict(enum.StrEnum):
    CAUGHT = "caught"
    CAUGHT_LATER = "caught by a later chapter"
    HARMLESS = "harmless"
    SURVIVED = "survived"
    INVALID = "invalid"
    ENDLESS = "endless"
    UNREACHED = "unreached"
    NOT_RUN = "not run"


class _OutOfSteps(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Baseline:
    """A case that passes without a fault, and what it does then."""

    check: Check
    case: Case
    seconds: float
    steps: int
    reached: frozenset[tuple[Function, Place]]


def judge(error: Exception) -> Verdict:
    """Only wrong values and stray accesses count. Any check would notice code that cannot run."""
    stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, _OutOfSteps):
        return Verdict.CAUGHT if any(code.co_name == GRADCHECK_POST_MORTEM for code in stack) else Verdict.ENDLESS
    if kernel.interpret.__code__ in stack:
        is_caught = isinstance(error, IndexError) and str(error).startswith("out-of-bounds")
    else:
        is_caught = isinstance(error, AssertionError | GradcheckError)
    return Verdict.CAUGHT if is_caught else Verdict.INVALID


class Runner:
    """Runs `checks`, which are given by chapter in the book's order, while it is `watching` the functions."""

    def __init__(self, functions: Sequence[Function], checks: Mapping[str, Sequence[Check]]) -> None:
        self.functions, self.checks = functions, checks
        self._baselines: dict[str, list[Baseline]] = {}
        self._reached: set[tuple[Function, Place]] = set()
        self._steps, self._step_limit = 0, math.inf

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """All are watched, since a fault in one function can make a loop in another endless."""
        with contextlib.ExitStack() as stack:
            for function in self.functions:
                stack.enter_context(planted(function, functools.partial(self._report, function)))
            yield

    def _report(self, function: Function, line: int, column: int) -> None:
        self._reached.add((function, (line, column)))
        self._steps += 1
        if self._steps > self._step_limit:
            raise _OutOfSteps

    def _run(self, check: Check, case: Case, step_limit: float) -> None:
        self._reached, self._steps, self._step_limit = set(), 0, step_limit
        check.run_case(case)

    def _measure(self, check: Check, case: Case) -> Baseline:
        began = time.thread_time()  # not the clock, which also counts whatever else the machine is doing
        try:
            self._run(check, case, math.inf)
        except Exception as error:
            raise ToolError(f"{check.label(case)} fails with no fault planted: {error!r}") from error
        return Baseline(check, case, time.thread_time() - began, self._steps, frozenset(self._reached))

    def baselines(self, chapter: str) -> list[Baseline]:
        """Measured when first needed, so that work on one chapter seldom waits for the others."""
        if chapter not in self._baselines:
            cases = [(check, case) for check in self.checks[chapter] for case in check.cases if not case.is_full_size]
            self._baselines[chapter] = [self._measure(check, case) for check, case in cases]
        return self._baselines[chapter]

    def reaching(self, function: Function, place: Place, chapters: Sequence[str]) -> list[Baseline]:
        """The cases of these chapters that run `place`, cheapest first."""
        cases = [each for chapter in chapters for each in self.baselines(chapter) if (function, place) in each.reached]
        return sorted(cases, key=lambda each: each.seconds)

    def chapters_after(self, function: Function) -> list[str]:
        """No earlier chapter can use it."""
        chapters = list(self.checks)
        return chapters[chapters.index(function.chapter) + 1 :]

    def attempt(self, function: Function, fault: Fault, cases: Sequence[Baseline]) -> Verdict:
        """The verdict of the first case that fails."""
        with planted(function, functools.partial(self._report, function), fault):
            for each in cases:
                try:
                    self._run(each.check, each.case, STEP_RATIO * each.steps + SPARE_STEPS)
                except Exception as error:
                    return judge(error)
        return Verdict.SURVIVED
