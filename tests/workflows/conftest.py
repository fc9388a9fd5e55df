import pytest

from tests.workflows import tiny


@pytest.fixture
def networks(cli, monkeypatch):
    tiny.install(monkeypatch)
