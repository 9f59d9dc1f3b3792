import pytest

from alh.alerts import notifier, receiver


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(notifier, "QUIET_S", 0.02)
    monkeypatch.setattr(receiver, "_FIRST_PAUSE_S", 0.01)
