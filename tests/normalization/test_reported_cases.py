import pytest

from benchmarks import reported_cases
from benchmarks.reported_cases import Ours, Prepared


@pytest.mark.filterwarnings("ignore:After", "ignore:fit ")
@pytest.mark.parametrize("kit", [Ours, pytest.param(Prepared, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", reported_cases.CASES, ids=lambda case: case.__name__)
def test_gives_the_right_result(case, kit):
    assert case(kit()) == reported_cases.CASES[case]
