"""What a watch keeps when it is stopped, killed or out of disk, and over a month."""

import pytest

from alh.alerts.options import OutletOptions
from alh.errors import UsageError
from alh.run.outlets import Outlets
from alh.store.rollup import Limits
from benchmarks.watch_month import BAD_DAYS, START, month
from benchmarks.watch_replicas import DAY_S, Replica, recording
from tests.store.sample_runs import store, traffic
from tests.watch.watching import verdict_of


class Pager(Outlets):
    """Outlets whose one receiver is a list."""

    has_unsent_messages = False

    def __init__(self, has_unsent_messages=False):
        super().__init__(OutletOptions(), command="watch", run="test", notice=print)
        self.has_unsent_messages = has_unsent_messages
        self.open, self.pages = [], []

    def _publish(self, alert, is_news):
        if is_news:
            self.pages.append(("fire" if alert.is_open else "resolve", alert.finding.source))
        else:
            self.open.append(alert.finding)


class Lives:
    def __init__(self, folder):
        self.folder, self.replica, self.now = folder, Replica("a", START), START

    async def live(self, *lengths, pager=None):
        """One process, in which each acceptance length lasts a quarter of an hour."""
        pager = pager or Pager()
        async with recording(self.folder, outlets=pager) as recorder:
            for self.replica.length in lengths:
                for _ in range(60):
                    self.now += 15
                    recorder.add(self.replica.scrape(self.now))
                await recorder.flush()
        return pager


async def test_the_baseline_and_an_open_alert_survive_with_no_second_page(tmp_path):
    lives = Lives(tmp_path)
    assert (await lives.live(3, 3)).pages == []
    assert (await lives.live(2)).pages == [("fire", "a")], "this process never saw the healthy level"
    still_down = await lives.live(2)
    assert (still_down.pages, [finding.source for finding in still_down.open]) == ([], ["a"])
    assert (await lives.live(3)).pages == [("resolve", "a")]
    well = await lives.live(3)
    assert (well.pages, well.open) == ([], [])
    assert (await lives.live(2)).pages == [("fire", "a")]


async def test_a_page_that_had_not_left_is_sent_by_the_next_process(tmp_path):
    lives = Lives(tmp_path)
    await lives.live(3, 3, 2, pager=Pager(has_unsent_messages=True))
    assert (await lives.live(2)).pages == [("fire", "a")]
    await lives.live(3, pager=Pager(has_unsent_messages=True))
    assert (await lives.live(3)).pages == [("resolve", "a")]


async def test_thinned_traffic_is_still_a_baseline(tmp_path):
    records = traffic(12_000, accepted=lambda name, at: 22 if name == "b" and at > 3000 else 26, seconds=3600)
    for life in (records[:10_000], records[10_000:]):
        async with recording(tmp_path, Limits(requests=3000)) as recorder:
            for record in life:
                recorder.add(record)
            await recorder.flush()
            verdict = recorder.verdict()
    assert [finding.prompt_type for finding in verdict.findings] == ["b"]
    assert 3000 < verdict.findings[0].alerted_at_s < 3400
    assert verdict.findings[0].baseline == pytest.approx(3, abs=0.03)
    assert verdict.requests.sent < 5000
    assert any("thinned" in note for note in verdict.notes)


async def test_a_soaks_folder_is_not_taken_over(tmp_path):
    with pytest.raises(UsageError, match="holds a soak"):
        await verdict_of(store(tmp_path, []), log=tmp_path / "requests.jsonl")


@pytest.mark.slow
async def test_thirty_days_stay_small_and_alert_only_on_the_real_fall(tmp_path):
    days = [day async for day in month(tmp_path, 4, 600, Limits(scrapes=2000))]
    [finding] = [finding for day in days for finding in day.raised]
    assert (finding.source, finding.baseline) == ("replica-0", pytest.approx(3, abs=0.02))
    assert BAD_DAYS[0] < finding.alerted_at_s / DAY_S < BAD_DAYS[0] + 0.2
    assert [number for number, day in enumerate(days) if day.open_alerts] == list(BAD_DAYS)
    assert max(day.disk_bytes for day in days[20:]) < 1.05 * max(day.disk_bytes for day in days[:10])
    assert days[25].memory_bytes - days[12].memory_bytes < 20 * 2**20
