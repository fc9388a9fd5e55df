import pytest

from benchmarks import reported_cases
from ipu_train.compat.common import KERAS_3


@pytest.mark.filterwarnings("ignore:After")
@pytest.mark.parametrize("case", reported_cases.CASES, ids=lambda case: case.__name__)
def test_gives_the_right_result(case):
    if case is reported_cases.short_run and not KERAS_3:
        pytest.skip("Keras 2.6 does not tell an optimizer that fit has ended")
    assert case(reported_cases.Ours()) == reported_cases.CASES[case]
