"""Every chapter's checks, run on the extracted package."""

import pytest

from fla_book.lab.catalogue import everything
from fla_book.lab.checks import Check

CASES = [pytest.param(check, case, id=check.label(case)) for check in everything(Check) for case in check.cases]


@pytest.mark.parametrize(("check", "case"), CASES)
def test_check(check, case):
    if not case.runs_here:
        pytest.skip("a full-size case needs a GPU")
    check.run_case(case)


def test_every_case_has_a_label_of_its_own():
    assert len({case.id for case in CASES}) == len(CASES) > 0


def test_every_check_has_a_name_of_its_own():
    names = [check.name for check in everything(Check)]
    assert len(set(names)) == len(names)
