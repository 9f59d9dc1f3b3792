from alh.report.live import Forecast
from alh.soak.sentinels import SoakSentinels
from alh.soak.traffic import warm_up
from tests.fake_server import serving
from tests.load.wiring import fitted


def said_in(total, step_s):
    said = []
    forecast = Forecast(said.append, iter(range(0, 10**6, step_s)).__next__)
    for done in range(1, total + 1):
        forecast.advance(done, total)
    return said


def test_a_slow_phase_says_what_is_left_and_a_quick_one_says_nothing():
    assert said_in(10, step_s=10) == [
        "20% done; about 1m20s of this step left",
        "80% done; about 20s of this step left",
    ]
    assert said_in(10, step_s=1) == []


async def test_the_warm_up_and_the_baseline_count_up_to_their_totals():
    warming, baseline = [], []
    async with serving() as server, fitted(server) as (fit, client):
        await warm_up(client, fit.plan, lambda *step: warming.append(step))
        await SoakSentinels(client, fit.plan, 10**6, list).take_baseline(lambda *step: baseline.append(step))
    for steps in (warming, baseline):
        assert steps
        assert steps == [(done + 1, len(steps)) for done in range(len(steps))]
