"""What sentinels may cost a replica whose traffic alh does not send: so many computed tokens in any hour."""

import msgspec

_HOUR_S = 3600
_MINUTE_S = 60
_UNPACED_SHARE = 0.25  # so that the first evidence comes quickly
_SWEEP_SHARE = 0.5  # the rest is for twins and healing


class HourlyBudget(msgspec.Struct):
    spent: dict[int, int] = {}  # tokens, by the minute's end in epoch seconds

    def add(self, tokens: int, now: float) -> None:
        minute = (int(now) // _MINUTE_S + 1) * _MINUTE_S
        self.spent = {at: count for at, count in self.spent.items() if now - at < _HOUR_S}
        self.spent[minute] = self.spent.get(minute, 0) + tokens

    def last_hour(self, now: float) -> int:
        return sum(count for at, count in self.spent.items() if now - at < _HOUR_S)

    def pause_s(self, sweep_tokens: int, tokens_per_hour: int, now: float) -> float:
        """After a sweep: long enough that the budget lasts the hour, and leaves no blind spell at its end."""
        if self.last_hour(now) < _UNPACED_SHARE * tokens_per_hour:
            return 0.0
        return _HOUR_S * sweep_tokens / (_SWEEP_SHARE * tokens_per_hour)
