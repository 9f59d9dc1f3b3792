"""`--prometheus`, against a real one whose history promtool has filled in."""

import asyncio
import subprocess
import time
from base64 import b64encode

import pytest
from aiohttp import ClientSession, web
from msgspec.structs import replace

from alh.errors import UsageError
from alh.watch.sources.options import PrometheusOptions
from benchmarks.watch_replicas import DAY_S, NAMES, Page, Replica, serving
from tests.programs import program, prometheus, scrape_job
from tests.watch.watching import stored, verdict_of, watching

HOURS = 6
ODD = 'a "b" \\ } or {'


def history(now):
    """For each replica, its team and its scrapes."""
    plans = {"falls": "x", "recovers": "x", "restarts": "y", "leaves": "y", "arrives": "y", "odd": ODD}
    for hour, (name, team) in zip((9, 19, 0, 4, 13, 22), plans.items(), strict=True):
        start = DAY_S + 3600 * hour  # each at its own time of day; "recovers" falls on the steepest climb
        shift_s = now - HOURS * 3600 - start
        replica, scrapes = Replica(name, start), []
        for minute in range(1, HOURS * 60):
            is_down = (name == "falls" and minute > 300) or (name == "recovers" and 180 < minute < 240)
            replica.length = 2.2 if is_down else 3
            if name == "restarts" and minute % 100 == 0:
                replica.restart(start + 60 * minute - 5)
            scrape = replica.scrape(start + 60 * minute)
            if not ((name == "leaves" and minute > 100) or (name == "arrives" and minute < 200)):
                scrapes.append(replace(scrape, observed_at=scrape.observed_at + shift_s))
        yield team, scrapes


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, fleet = tmp_path_factory.mktemp("prometheus"), list(history(round(time.time())))
    with (folder / "history.txt").open("w") as file:
        for metric, attribute in NAMES.items():
            for team, scrapes in fleet:
                escaped = team.replace("\\", "\\\\").replace('"', '\\"')
                labels = f'job="vllm",instance="{scrapes[0].source}",team="{escaped}"'
                file.writelines(
                    f"{metric}{{{labels}}} {getattr(s, attribute)} {s.observed_at}\n" for s in scrapes
                )
        file.write("# EOF\n")
    backfill = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", file.name, folder / "data"]
    subprocess.run(backfill, check=True, capture_output=True)
    # Too few for the fleet in one query, as a large fleet would find the usual limit.
    with prometheus(folder, None, "--query.max-samples=3000") as url:
        yield url


async def test_history_is_judged_and_only_what_is_still_wrong_is_announced(url, tmp_path):
    source = PrometheusOptions(url=url, since_s=HOURS * 3600)
    async with watching(tmp_path, 60, prometheus=source) as watch:
        await watch.says("ALERT")
    assert {(f.signal, f.source, f.resolved_at_s is None) for f in watch.verdict.findings} == {
        ("acceptance_length", "falls", True),
        ("acceptance_length", "recovers", False),
    }
    assert (watch.said.count("ALERT"), watch.said.count("RESOLVED")) == (1, 0)
    assert any(note.startswith("restarts restarted") for note in watch.verdict.notes)
    memory = "SELECT memory_bytes FROM scrapes WHERE source = 'leaves'"
    assert len(stored(tmp_path, memory)) == len(set(stored(tmp_path, memory))) == 100

    again = await verdict_of(tmp_path, 60, prometheus=source)
    assert len(stored(tmp_path, memory)) == 100, "history is read once"
    assert [f.source for f in again.findings if f.resolved_at_s is None] == ["falls"]


async def test_a_week_is_read_within_the_limit_on_points_and_a_label_stays_text(url, tmp_path):
    source = PrometheusOptions(url=f"{url}/api/v1/", since_s=7 * 86_400, match=(("team", ODD),))
    verdict = await verdict_of(tmp_path, prometheus=source)
    assert (verdict.verdict, stored(tmp_path, "SELECT DISTINCT source FROM scrapes")) == ("pass", ["odd"])


async def test_no_series_is_inconclusive_and_says_so(url, tmp_path):
    verdict = await verdict_of(tmp_path, prometheus=PrometheusOptions(url=url, match=(("team", "none"),)))
    assert verdict.verdict == "inconclusive"
    [message] = stored(tmp_path, "SELECT message FROM events WHERE kind = 'source_quiet'")
    assert "check its targets and --match" in message


async def test_a_missing_replica_label_lists_the_labels_that_there_are(url, tmp_path):
    with pytest.raises(UsageError, match="one of: instance, job, team"):
        await verdict_of(
            tmp_path, prometheus=PrometheusOptions(url=url, since_s=3600, replica_labels=("pod",))
        )


async def test_an_outage_is_made_up_for_and_a_password_is_kept_nowhere(url, tmp_path, monkeypatch):
    monkeypatch.setenv("ALH_PROMETHEUS_USER", "alh")
    monkeypatch.setenv("ALH_PROMETHEUS_TOKEN", "hunter2-hunter2")
    encoded, keys = b64encode(b"alh:hunter2-hunter2").decode(), []

    async def proxy(request):
        keys.append(request.headers["Authorization"])
        if len(keys) in (1, 5, 6):
            return web.Response(status=503, text=f"down for {keys[-1]} hunter2-hunter2")
        async with session.get(f"{url}{request.path}", params=request.query) as answer:
            return web.Response(status=answer.status, body=await answer.read())

    async with ClientSession() as session, serving([web.get("/api/v1/{route}", proxy)]) as address:
        source = PrometheusOptions(url=address, since_s=600, match=(("instance", "odd"),))
        async with watching(tmp_path, 0.5, prometheus=source) as watch:
            await watch.says("metrics again")
            await watch.until(lambda: len(stored(tmp_path, "SELECT 1 FROM scrapes")) >= 5)
    values = stored(tmp_path, "SELECT spec_steps FROM scrapes")
    assert (len(values), set(keys)) == (len(set(values)), {f"Basic {encoded}"})
    assert len(values) >= 5
    kept = watch.said + (tmp_path / "run.sqlite").read_text(errors="ignore")
    assert "HTTP 503" in kept and "hunter2" not in kept and encoded not in kept


async def test_a_store_with_no_scalars_and_no_patterns_of_names_gives_the_same(url, tmp_path):
    async def store(request):
        """VictoriaMetrics has the first habit, and Google's managed Prometheus the second."""
        form = dict(request.query)
        if "__name__=~" in form.get("query", ""):
            return web.Response(status=400, text="=~ is an unsupported matchtype for the __name__ label")
        form |= {"query": "vector(time())"} if form.get("query") == "time()" else {}
        async with session.get(f"{url}{request.path}", params=form) as answer:
            return web.Response(status=answer.status, body=await answer.read())

    async with ClientSession() as session, serving([web.get("/api/v1/{route:.*}", store)]) as address:
        for name, source in (("usual", url), ("other", address)):
            options = PrometheusOptions(url=source, since_s=1800, match=(("instance", "odd"),))
            await verdict_of(tmp_path / name, 60, prometheus=options)
    newest = "SELECT spec_steps || ' ' || memory_bytes FROM scrapes ORDER BY observed_at DESC LIMIT 9"
    assert len(set(stored(tmp_path / "other", newest)) & set(stored(tmp_path / "usual", newest))) >= 7


@pytest.mark.parametrize(("status", "message"), [(401, "set ALH_PROMETHEUS_TOKEN"), (200, "not answer like")])
async def test_a_wrong_address_or_token_ends_the_watch_at_once(tmp_path, status, message):
    async def answer(_):
        return web.Response(status=status, text="<html>")

    async with serving([web.get("/api/v1/query", answer)]) as address:
        with pytest.raises(UsageError, match=message):
            await verdict_of(tmp_path, prometheus=PrometheusOptions(url=address))


@pytest.mark.slow
async def test_a_live_stall_is_seen_through_prometheus(tmp_path):
    replica, page = Replica("a", time.time(), is_stalled=True), Page()
    (policy := tmp_path / "policy.yaml").write_text("policy: {stall_s: 2}")

    scraped = asyncio.Semaphore(0)

    async def metrics(_):
        scraped.release()
        return web.Response(text=page.of(replica.scrape(time.time())))

    async with serving([web.get("/metrics", metrics)]) as address:
        with prometheus(tmp_path / "prometheus", {"scrape_configs": [scrape_job("vllm", address)]}) as url:
            for _ in range(3):  # a Prometheus with no series for `stall_s` is an outage of its own
                await asyncio.wait_for(scraped.acquire(), 60)
            async with watching(
                tmp_path, 1, prometheus=PrometheusOptions(url=url), policy=str(policy)
            ) as watch:
                await watch.says("ALERT")
    assert [(f.signal, f.source) for f in watch.verdict.findings] == [("stall", address)]
