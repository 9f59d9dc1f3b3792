"""The image, Compose, the rules and the chart, as far as their own tools can check them without a cluster."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from alh import __version__
from alh.alerts.grafana import dashboard_path
from tests.command import alh
from tests.programs import program

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "alh"
RULES = yaml.safe_load((DEPLOY / "prometheus" / "rules.yml").read_text())


def run(name, *arguments, **options):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(release="prod", **values):
    text = run("helm", "template", release, CHART, "--values", "-", input=yaml.safe_dump(values))
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text) if manifest}


def pods(manifests):
    job = manifests["CronJob"]["spec"]["jobTemplate"]
    return manifests["Deployment"]["spec"]["template"], job["spec"]["template"]


def assert_alh_takes(arguments):
    """An unknown option is an error even beside --help."""
    done = alh(*arguments, "--help")
    assert done.returncode == 0, done.stderr


def test_the_rules_pass_their_tests():
    run("promtool", "test", "rules", DEPLOY / "prometheus" / "rules.test.yml")


def test_every_rule_has_a_runbook_a_test_and_a_line_in_the_docs():
    tests, docs = (
        (DEPLOY / "prometheus" / "rules.test.yml").read_text(),
        (ROOT / "docs/alerts.md").read_text(),
    )
    for rule in (rule for group in RULES["groups"] for rule in group["rules"]):
        assert rule["annotations"]["runbook"]
        assert rule["alert"] in tests
        assert f"| `{rule['alert']}` | {rule['labels']['severity']} |" in docs


def test_prometheus_and_alertmanager_take_their_configuration():
    run("promtool", "check", "config", DEPLOY / "prometheus" / "prometheus.yml")
    run("amtool", "check-config", DEPLOY / "alertmanager.yml")


def test_compose_mounts_files_that_exist_and_publishes_only_on_loopback():
    config = run("docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "demo", "config")
    services = yaml.safe_load(config)["services"]
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
    assert [services[name]["build"]["target"] for name in ("alh", "demo")] == ["light", "full"]
    assert_alh_takes(services["alh"]["command"])
    assert_alh_takes(services["demo"]["command"])


def test_the_image_is_built_from_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    needed.add("deploy/light")
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    admitted = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert needed <= set(" ".join(copies).split()) == set(admitted)


def test_the_chart_passes_lint():
    run("helm", "lint", "--strict", CHART)


def test_prometheus_finds_both_pods_and_gets_the_shipped_rules():
    manifests = rendered()
    service, monitor = manifests["Service"], manifests["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    [port] = service["spec"]["ports"]
    assert monitor["endpoints"][0]["port"] == port["name"]
    for pod in pods(manifests):
        [container] = pod["spec"]["containers"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert container["ports"] == [{"name": port["targetPort"], "containerPort": 9464}]
        assert "--listen=0.0.0.0:9464" in container["args"]
        assert container["image"] == f"alh-light:{__version__}"
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
    assert manifests["PrometheusRule"]["spec"] == RULES
    assert json.loads(manifests["ConfigMap"]["data"]["alh.json"]) == json.loads(dashboard_path().read_text())
    assert manifests["CronJob"]["spec"]["suspend"], "it sends no load until it is told where"


def test_values_reach_the_pods_as_they_were_written():
    awkward = '--alert-label=team=a: "b" #c'
    manifests = rendered(
        "r" * 53,
        existingSecret="keys",
        watch={"args": ["--log", "/logs/requests.jsonl", awkward], "storage": {"existingClaim": "mine"}},
        soak={"url": "http://staging:8000", "hours": 0.5, "args": ["--seed", 7]},
        volumes=[{"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}}],
        volumeMounts=[{"name": "logs", "mountPath": "/logs"}],
    )
    watch, soak = (pod["spec"]["containers"][0] for pod in pods(manifests))
    assert watch["args"][-3:] == ["--log", "/logs/requests.jsonl", awkward]
    assert soak["args"][-4:] == ["--hours=0.5", "--url=http://staging:8000", "--seed", "7"]
    for container in (watch, soak):
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert container["volumeMounts"][-1]["mountPath"] == "/logs"
        assert_alh_takes(container["args"])
    assert "PersistentVolumeClaim" not in manifests
    assert not manifests["CronJob"]["spec"]["suspend"]
    assert len(manifests["CronJob"]["metadata"]["name"]) <= 52


@pytest.mark.parametrize(("part", "kinds"), [("soak", {"CronJob"}), ("serviceMonitor", {"ServiceMonitor"})])
def test_a_part_can_be_left_out(part, kinds):
    assert rendered().keys() - rendered(**{part: {"enabled": False}}).keys() == kinds


def test_without_a_watch_no_rule_pages_for_its_absence():
    manifests = rendered(watch={"enabled": False})
    assert "Deployment" not in manifests
    assert [group["name"] for group in manifests["PrometheusRule"]["spec"]["groups"]] == ["alh"]


def test_the_sidecar_takes_the_traffic_and_outlasts_its_streams():
    values = {"sidecar": {"enabled": True, "engine": {"image": "vllm"}, "args": ["--hot-prefixes=5"]}}
    manifests = rendered(**values)
    template, service = manifests["StatefulSet"]["spec"]["template"], manifests["Service"]["spec"]
    [engine], [proxy] = template["spec"]["initContainers"], template["spec"]["containers"]
    assert engine == {"name": "engine", "image": "vllm", "restartPolicy": "Always"}
    assert service["selector"].items() <= template["metadata"]["labels"].items()
    assert {"name": service["ports"][0]["targetPort"], "containerPort": 8080} in proxy["ports"]
    assert {"--proxy=0.0.0.0:8080", "--proxy-drain=600s"} <= set(proxy["args"])
    assert template["spec"]["terminationGracePeriodSeconds"] > 600

    config = run(
        "docker-compose", "-f", DEPLOY / "compose.yaml", "-f", DEPLOY / "compose.proxy.yaml", "config"
    )
    composed = yaml.safe_load(config)["services"]["alh"]
    assert [(port["host_ip"], port["target"]) for port in composed["ports"]] == [("127.0.0.1", 8080)]
    assert_alh_takes([*proxy["args"], *composed["command"][1:]])
