"""A soak of the faulty engine, as real Prometheus and Alertmanager see it."""

import json
import re
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest
import yaml

from alh.alerts.grafana import dashboard_path
from alh.launch.command import free_port
from alh.store.run import StoredRun
from tests.command import ALH
from tests.deploy.figures import WINDOW_S, expected_panels
from tests.programs import alertmanager, get_json, prometheus, query, scrape_job
from tests.waiting import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads(dashboard_path().read_text())
RUN = "nightly (1.0)"
VARIABLES = {"run": RUN, "type": ".*"} | dict.fromkeys(
    ("window", "__range", "__rate_interval"), f"{WINDOW_S}s"
)
# rate() misses the traffic before the first scrape, which has to be a small part of it.
ENOUGH_TRAFFIC = """
    count_over_time(alh_requests_total[1h]) >= 25
    and on () count(alh_baseline_acceptance_length) == count(alh_requests_total)
"""


@dataclass(frozen=True)
class Soaked:
    prometheus: str
    live_alerts: list  # what Alertmanager held while the soak was still running
    verdict: dict
    folder: Path
    last_scrape_at: float

    def ask(self, expression, **variables):
        expression = Template(expression).substitute(VARIABLES | variables)
        return query(self.prometheus, expression, time=self.last_scrape_at)


@pytest.fixture(scope="module")
def soaked(tmp_path_factory):
    folder, listen = tmp_path_factory.mktemp("stack"), f"127.0.0.1:{free_port()}"
    config = {"scrape_configs": [scrape_job("alh", listen)], "rule_files": [f"{DEPLOY}/prometheus/rules.yml"]}
    with (
        alertmanager(folder / "am", yaml.safe_load((DEPLOY / "alertmanager.yml").read_text())) as pager,
        prometheus(folder / "prometheus", config) as url,
    ):
        argv = [*ALH, "soak", "--fault", "stale-lookahead", "--hours", "1", "--out", folder / "run", "--json"]
        argv += ["--workload", Path(__file__).with_name("faulty.yaml"), "--run-name", RUN]
        argv += ["--listen", listen, "--alertmanager", pager, "--", "--block-size", "8"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as soak:

            def alerts():
                with suppress(subprocess.TimeoutExpired):  # spaces the queries out
                    pytest.fail(f"the soak ended by itself, with status {soak.wait(0.5)}")
                return query(url, ENOUGH_TRAFFIC) and get_json(f"{pager}/api/v2/alerts")

            try:
                live_alerts = wait_until(alerts, timeout_s=400)
                soak.send_signal(signal.SIGINT)
                verdict = json.loads(soak.communicate()[0])
            finally:
                soak.kill()
        assert soak.returncode == 1
        [series] = get_json(f"{url}/api/v1/query", query="alh_start_timestamp_seconds[1h]")["data"]["result"]
        yield Soaked(url, live_alerts, verdict, folder / "run", series["values"][-1][0])


def by_type(series):
    return {labels["prompt_type"]: value for labels, value in series}


def test_the_alert_reaches_alertmanager_during_the_run(soaked):
    messages = {f["prompt_type"]: f["message"] for f in soaked.verdict["findings"]}
    for alert in soaked.live_alerts:
        labels = alert["labels"]
        assert (labels["alertname"], labels["run"], labels["signal"]) == (
            "AlhRegression",
            RUN,
            "acceptance_length",
        )
        assert messages[labels.get("prompt_type")].startswith(alert["annotations"]["description"])
        assert alert["receivers"] == [{"name": "on-call"}]


def test_the_rule_would_have_paged_for_the_same_findings_had_alh_not(soaked):
    groups = yaml.safe_load((DEPLOY / "prometheus" / "rules.yml").read_text())["groups"]
    rule = groups[0]["rules"][0]["expr"]
    assert soaked.ask(rule) == []
    paged = [labels.get("prompt_type") for labels, _ in soaked.ask(rule.partition("unless")[0])]
    assert sorted(paged, key=str) == sorted((f["prompt_type"] for f in soaked.verdict["findings"]), key=str)


@pytest.mark.parametrize(
    ("field", "expression"),
    [
        ("requests", "alh_requests_total"),
        ("acceptance_length", "1 + alh_spec_accepted_tokens_total / alh_spec_steps_total"),
        ("cache_hit_rate", "alh_cache_hit_tokens_total / alh_cache_queried_tokens_total"),
        ("sentinel_baseline", "alh_sentinel_baseline_acceptance_length"),
    ],
)
def test_the_last_scrape_agrees_with_the_verdict_exactly(soaked, field, expression):
    figures = {name: summary[field] for name, summary in soaked.verdict["types"].items()}
    assert by_type(soaked.ask(expression)) == pytest.approx(figures)


def test_every_query_of_the_dashboard_gives_the_runs_own_figures(soaked):
    expected = expected_panels(StoredRun(soaked.folder), soaked.verdict)
    shown = {}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            for labels, value in soaked.ask(target["expr"]):
                shown.setdefault(panel["title"], {})[legend(target, labels)] = value
    assert [panel["title"] for panel in DASHBOARD["panels"] if panel["type"] != "row"] == list(expected)
    for title, series in expected.items():
        assert shown.get(title, {}) == series, title


def test_every_graph_runs_as_a_range_query(soaked):
    span = {"start": soaked.last_scrape_at - 20, "end": soaked.last_scrape_at, "step": 5}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"] if panel["type"] == "timeseries" else ():
            expression = Template(target["expr"]).substitute(VARIABLES)
            answer = get_json(f"{soaked.prometheus}/api/v1/query_range", query=expression, **span)
            assert len(answer["data"]["result"]) == len(soaked.ask(target["expr"])), panel["title"]


def test_the_variables_offer_this_run_and_its_types_and_narrow_the_panels(soaked):
    def offered(name):
        [variable] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == name]
        if (query := variable["query"]).startswith("query_result("):
            series = soaked.ask(query.removeprefix("query_result(")[:-1].replace("$__range", "1h"))
            rows = (
                f'{{prompt_type="{labels["prompt_type"]}"}} 1 0' for labels, _ in series
            )  # as Grafana has them
            return {re.match(variable["regex"].strip("/"), row)[1] for row in rows}
        selector, _, label = variable["query"].removeprefix("label_values(")[:-1].rpartition(", ")
        return {labels[label] for labels, _ in soaked.ask(selector)}

    assert (offered("run"), offered("type")) == ({RUN}, soaked.verdict["types"].keys())
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            assert soaked.ask(target["expr"], run="another") == []
            if "{{prompt_type}}" in target["legendFormat"] and panel["type"] == "timeseries":
                assert by_type(soaked.ask(target["expr"], type="type-00")).keys() == {"type-00"}


@pytest.mark.parametrize(("prompt_type", "line"), [("type-01", "hot"), ("type-02", "cold")])
def test_a_type_is_on_its_own_side_of_hot_against_cold(soaked, prompt_type, line):
    [panel] = [panel for panel in DASHBOARD["panels"] if panel["title"] == "Hot against cold types"]
    drawn = [each["legendFormat"] for each in panel["targets"] if soaked.ask(each["expr"], type=prompt_type)]
    assert drawn == [line]


def legend(target, labels):
    if target.get("format") == "table":
        return f"{labels.get('prompt_type', labels['signal'])} {target['legendFormat']}"
    return re.sub(r"{{(\w+)}}", lambda match: labels.get(match[1], ""), target["legendFormat"]).strip()
