import pytest

from alh.outlets.delivery import announcer, receiver


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(announcer, "QUIET_S", 0.02)
    monkeypatch.setattr(receiver, "_FIRST_PAUSE_S", 0.01)
