"""The tests of options and of the inventory load no TensorFlow."""

import pytest

from tests.commands import run_python
from tests.places import ROOT

PYTEST = """
import sys, pytest
assert pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]) == 0
print("Loaded:", sorted({"tensorflow", "keras"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_options_and_the_inventory_are_tested_without_tensorflow(tmp_path):
    folders = ROOT / "tests" / "config", ROOT / "tests" / "data" / "discovery"
    # The random layouts take most of the time, and go through the same code as the others.
    output = run_python(PYTEST, *folders, "-k", "not random_layouts", "--basetemp", tmp_path)
    assert output.splitlines()[-1] == "Loaded: []"
