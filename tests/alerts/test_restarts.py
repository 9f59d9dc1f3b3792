from alh.alerts.alert import RestartMark, restarts_among
from alh.model.records import Event, EventKind


def test_a_cache_reset_and_a_relaunch_are_marked_and_a_notice_is_not():
    kinds = (EventKind.CACHE_RESET, EventKind.NOTICE, EventKind.ENGINE_RESTARTED)
    assert restarts_among(Event(observed_at=at, kind=kind) for at, kind in enumerate(kinds)) == [
        RestartMark(0, "The prefix cache was reset."),
        RestartMark(2, "The engine restarted."),
    ]
