import pytest

from alh.soak import run


@pytest.fixture
def no_reports(monkeypatch):
    """The charts take longer to draw than these soaks to run."""
    monkeypatch.setattr(run, "write_reports", lambda folder, _: folder)
