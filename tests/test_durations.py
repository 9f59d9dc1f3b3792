import pytest

from alh.durations import format_duration, parse_duration
from alh.errors import UsageError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("90", 90), ("1h30m", 5400), (" 1.5 H ", 5400), ("7d", 604800), ("250ms", 0.25)],
)
def test_reads_a_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0s", "-5s", "soon", "1h30", "3 months", "nan", "1e9", "9" * 310])
def test_refuses_anything_else(text):
    with pytest.raises(UsageError, match="like 90s"):
        parse_duration(text)


def test_writes_a_duration():
    assert [format_duration(s) for s in (5, 59.6, 95, 43200)] == ["5s", "1m00s", "1m35s", "12h00m"]
