"""Webhooks, Slack and Alertmanager, and the ways that they fail."""

import asyncio
import json
import socket

import pytest

from alh.alerts import alertmanager as alertmanager_notifier
from alh.alerts import notifier
from alh.alerts import receiver as receivers
from alh.alerts.alert import Alert
from alh.alerts.bodies import slack_body
from alh.alerts.receiver import Failure, Receiver
from alh.model.verdict import Signal
from alh.report.wording import next_step
from alh.run import outlets as session
from tests.alerts.harness import AWKWARD, SECRET, finding, open_inbox, outlets_for
from tests.programs import alertmanager, get_json
from tests.waiting import until


def told(inbox):
    return [(body["status"], [f["prompt_type"] for f in body["findings"]]) for body in inbox.bodies]


async def test_an_alert_fires_once_resolves_and_can_fire_again():
    async with open_inbox() as inbox, outlets_for(webhook_url=inbox.url) as outlets:
        outlets.follow([finding()])
        await until(lambda: inbox.bodies)
        outlets.follow([finding()])
        outlets.follow([finding(cache_damaged=True)])
        outlets.follow([])
        outlets.follow([])
        outlets.follow([finding()])
    assert told(inbox) == [("firing", ["chat"]), ("resolved", ["chat"]), ("firing", ["chat"])]


async def test_types_that_go_together_make_one_message():
    names = [f"type-{index:02}" for index in range(60)]
    async with (
        open_inbox() as hook,
        open_inbox() as slack,
        outlets_for(webhook_url=hook.url, slack_url=slack.url, alert_labels=(("team", "llm"),)) as outlets,
    ):
        outlets.follow(map(finding, names))
    assert told(hook) == [("firing", names)]
    assert (hook.bodies[0]["run"], hook.bodies[0]["labels"]) == ("prod", {"team": "llm"})
    [message] = slack.bodies
    assert message["text"] == f"prod: regression in acceptance length on {', '.join(names[:5])} and 55 more"
    assert len(message["blocks"]) <= 50, "Slack's limit"


async def test_a_waiting_message_takes_what_a_twin_showed_since(monkeypatch):
    monkeypatch.setattr(notifier, "QUIET_S", 600)
    async with open_inbox() as inbox, outlets_for(slack_url=inbox.url) as outlets:
        outlets.follow([finding()])
        await asyncio.sleep(0)
        outlets.follow([finding(cache_damaged=True)])
    [message] = inbox.bodies
    assert "the cached prefix is damaged" in message["blocks"][-1]["text"]["text"]


async def test_a_restored_alert_is_not_announced_again_but_its_recovery_is():
    async with open_inbox() as inbox, outlets_for(webhook_url=inbox.url) as outlets:
        outlets.restore([finding()])
        outlets.follow([finding()])
        assert not outlets.has_unsent_messages
        outlets.follow([])
        assert outlets.has_unsent_messages
    assert told(inbox) == [("resolved", ["chat"])]
    assert not outlets.has_unsent_messages


async def test_a_name_is_never_markup_in_slack():
    async with open_inbox() as inbox, outlets_for(slack_url=inbox.url) as outlets:
        outlets.follow([finding(AWKWARD), finding("long", message="&" * 5000)])
    [message] = inbox.bodies
    texts = [block["text"] for block in message["blocks"]]
    assert "<" not in json.dumps(message)
    assert texts[1]["text"].startswith('&lt;!channel&gt; *a* &amp; "b"')
    assert message["mrkdwn"] is False
    assert all(text["type"] == "plain_text" and len(text["text"]) <= 3000 for text in texts)


def test_a_long_message_fits_slack_and_ends_on_no_half_entity():
    alerts = [Alert(finding(f"type-{n}", message="a" + "&" * 5000), 0.0) for n in range(20)]
    texts = [block["text"]["text"] for block in slack_body("prod", alerts)["blocks"]]
    assert sum(map(len, texts)) <= 12_000
    assert texts[1].endswith("&amp;")


def test_a_receiver_that_asks_for_a_long_pause_gets_it():
    assert Receiver("slack", None, print).pause_s(Failure.of_status(429, "300")) == 300


async def test_a_password_in_the_url_is_sent_as_basic_authentication():
    async with (
        open_inbox() as inbox,
        outlets_for(webhook_url=inbox.url.replace("//", "//me:p%40ss@")) as outlets,
    ):
        outlets.follow([finding()])
    assert inbox.authorization == "Basic bWU6cEBzcw=="


async def test_retries_keep_the_id_and_the_order():
    notices = []
    async with open_inbox(503, 429) as inbox, outlets_for(notices, webhook_url=inbox.url) as outlets:
        outlets.follow([finding()])
        await until(lambda: inbox.attempts)
        outlets.follow([])
    assert told(inbox) == [("firing", ["chat"]), ("resolved", ["chat"])]
    assert inbox.attempts[:3] == [inbox.bodies[0]] * 3
    assert notices == ["Could not deliver to webhook: HTTP 503.", "Delivery to webhook works again."]


@pytest.mark.parametrize("status", [302, 403])
async def test_a_refused_message_is_reported_and_the_next_still_goes(status):
    notices = []
    async with open_inbox(status) as inbox, outlets_for(notices, webhook_url=inbox.url) as outlets:
        outlets.follow([finding()])
        outlets.follow([])
    assert told(inbox) == [("resolved", ["chat"])]
    assert f"Gave up on delivering a message (HTTP {status}) to webhook." in notices


async def test_a_message_that_cannot_be_encoded_does_not_end_delivery():
    notices = []
    async with open_inbox() as inbox, outlets_for(notices, webhook_url=inbox.url) as outlets:
        outlets.follow([odd := finding("odd", message="\ud800")])
        await until(lambda: any("Gave up" in notice for notice in notices))
        outlets.follow([odd, finding()])
    assert told(inbox) == [("firing", ["chat"])]
    assert outlets.has_unsent_messages, "a restart should try the dropped one again"


async def test_a_hung_receiver_holds_up_neither_the_others_nor_the_end(monkeypatch):
    monkeypatch.setattr(session, "DRAIN_S", 0.05)
    monkeypatch.setattr(receivers, "TIMEOUT_S", 3600)
    notices = []
    async with open_inbox(None) as hung, open_inbox() as well:
        async with outlets_for(notices, webhook_url=hung.url, slack_url=well.url) as outlets:
            outlets.follow([finding()])
            await until(lambda: hung.attempts and well.bodies)
        assert outlets.has_unsent_messages
    assert "Gave up on delivering the run's last messages to webhook." in notices


@pytest.mark.parametrize(
    ("trouble", "reason"), [("closed", "connection refused"), ("tls", "TLS"), ("hung", "timed out")]
)
async def test_a_failure_names_its_cause_and_no_part_of_the_url(monkeypatch, trouble, reason):
    monkeypatch.setattr(session, "DRAIN_S", 0.01)
    monkeypatch.setattr(receivers, "TIMEOUT_S", 0.05 if trouble == "hung" else 30)
    notices = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with open_inbox(None) as inbox:
            url = {
                "closed": f"http://user:{SECRET}@127.0.0.1:{closed.getsockname()[1]}/{SECRET}",
                "tls": inbox.url.replace("http:", "https:"),
                "hung": inbox.url,
            }[trouble]
            async with outlets_for(notices, slack_url=url) as outlets:
                outlets.follow([finding()])
                await until(lambda: notices)
    assert reason in notices[0]
    assert not any(SECRET in notice or "127.0.0.1" in notice for notice in notices)


def test_retry_after_is_kept_where_it_is_in_seconds():
    assert Failure.of_status(429, "30") == Failure("HTTP 429", retry_after_s=30)
    assert Failure.of_status(503, "Fri, 31 Dec 1999 23:59:59 GMT") == Failure("HTTP 503")


def test_every_signal_has_a_next_step_of_its_own():
    assert len({next_step(finding(signal=signal)) for signal in Signal}) == len(Signal)


async def test_alertmanager_hears_of_an_open_alert_again_and_of_its_end_once(monkeypatch):
    monkeypatch.setattr(alertmanager_notifier, "_RESEND_S", 0.01)
    async with open_inbox(500) as inbox, outlets_for(alertmanager_urls=(inbox.url,)) as outlets:
        outlets.restore([finding(), finding("code")])
        await until(lambda: len(inbox.bodies) >= 2)
        outlets.follow([finding("code")])
        await until(lambda: len(inbox.bodies[-1]) == 1)
    *repeats, last = [alert for body in inbox.bodies for alert in body if "chat" in alert["labels"].values()]
    assert len({alert["startsAt"] for alert in (*repeats, last)}) == 1
    assert last["endsAt"] < repeats[0]["endsAt"] < repeats[-1]["endsAt"]


async def test_a_real_alertmanager_holds_an_alert_through_a_restart_until_it_recovers(tmp_path):
    with alertmanager(tmp_path) as url:
        options = {"alertmanager_urls": (f"{url}/",), "alert_labels": (("severity", "warning"),)}
        async with outlets_for(**options) as outlets:
            outlets.follow([finding(AWKWARD, source="a:8000")])
        [alert] = get_json(f"{url}/api/v2/alerts")
        assert alert["labels"] == {
            "alertname": "AlhRegression",
            "severity": "warning",
            "run": "prod",
            "signal": "acceptance_length",
            "prompt_type": AWKWARD,
            "source": "a:8000",
            "evidence": "traffic",
        }
        assert alert["annotations"]["description"] == f"{AWKWARD} fell."
        async with outlets_for(**options) as outlets:
            outlets.restore([finding(AWKWARD, source="a:8000")])
        assert [again["startsAt"] for again in get_json(f"{url}/api/v2/alerts")] == [alert["startsAt"]]
        async with outlets_for(**options) as outlets:
            outlets.restore([finding(AWKWARD, source="a:8000")])
            outlets.follow([])
        await until(lambda: not get_json(f"{url}/api/v2/alerts"))
