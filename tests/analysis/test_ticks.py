import numpy as np
import pytest

from alh.analysis.windows.ticks import Ticker
from alh.model.batch import Requests


def tick_sizes(rate, seconds, batch):
    times, ticker = np.arange(rate * seconds) / rate, Ticker(0.0)
    return [
        len(tick.requests)
        for part in np.split(times, range(batch, len(times), batch))
        for tick in ticker.cut(Requests.from_columns({"timestamp": part}), part[-1])
    ]


@pytest.mark.parametrize(("rate", "seconds", "largest"), [(20, 5000, 2000), (500, 800, 10_000)])
def test_a_tick_is_bounded_in_time_and_in_requests_however_it_is_batched(rate, seconds, largest):
    sizes = tick_sizes(rate, seconds, 50_000)
    assert max(sizes) == pytest.approx(largest, rel=0.01)
    assert sizes == tick_sizes(rate, seconds, 7001)
