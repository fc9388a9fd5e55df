import pytest


@pytest.fixture
def _quick_reports():
    """Here the reports have their curves."""
