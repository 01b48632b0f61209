"""The deployment's files, before the programs that read them."""

import os
import re
import shutil
import socket
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from processes import Server, free_port, running
from twinpool.cli.main import app

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT = DEPLOY / "systemd/twinpool.service"
OVERRIDES = ["gpu", "eight-gpus", "two-hosts", "second-host", "pipeline"]


def published(services):
    return {(n, p["host_ip"], p["target"]) for n, s in services.items() for p in s.get("ports", [])}


def test_compose_accepts_every_combination_of_files(compose):
    assert {f"compose.{name}.yaml" for name in OVERRIDES} == {
        p.name for p in DEPLOY.glob("compose.*.yaml")
    }
    for count in range(len(OVERRIDES) + 1):
        for names in combinations(OVERRIDES, count):
            assert "decode" in compose(*(f"compose.{name}.yaml" for name in names))


def test_only_the_overrides_for_two_hosts_publish_beyond_loopback(compose):
    usual = published(compose())
    assert {(host, port) for _, host, port in usual} == {
        ("127.0.0.1", p) for p in (8000, 9090, 3000)
    }
    assert published(compose("compose.two-hosts.yaml")) - usual == {("router", "0.0.0.0", 8100)}
    assert published(compose("compose.second-host.yaml")) == {("decode", "0.0.0.0", 8101)}


def test_eight_gpus_go_to_eight_workers(compose):
    cards = {
        id: (service["command"][1], service["build"]["target"], service["build"]["dockerfile"])
        for service in compose("compose.gpu.yaml", "compose.eight-gpus.yaml").values()
        for device in service.get("deploy", {})
        .get("resources", {})
        .get("reservations", {})
        .get("devices", [])
        for id in device["device_ids"]
    }
    assert cards == {
        str(i): ("prefill" if i < 4 else "decode", "cuda", "deploy/Dockerfile") for i in range(8)
    }


def test_every_variable_is_one_of_our_options():
    commands = typer.main.get_command(app).commands.values()
    known = {option.envvar for command in commands for option in command.params}
    texts = [
        path.read_text() for path in DEPLOY.rglob("*") if path.is_file() and path.name != ".env"
    ]
    assert set(re.findall(r"TWINPOOL_[A-Z_]+", " ".join(texts))) - known == {"TWINPOOL_CACHE"}


def test_systemd_accepts_the_unit(need, tmp_path):
    program = need(shutil.which("systemd-analyze"), "systemd")
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/twinpool", sys.prefix))
    ran = subprocess.run([program, "verify", unit], capture_output=True, text=True)
    assert ran.returncode == 0 and UNIT.name not in ran.stdout + ran.stderr, ran.stderr


def test_the_unit_is_told_when_serve_is_ready_and_outwaits_its_drain(target):
    unit = dict(re.findall(r"^(\w+)=(.*)", UNIT.read_text(), re.M))
    options = typer.main.get_command(app).commands["serve"].params
    (drain,) = (each.default for each in options if each.name == "drain_time")
    assert (unit["Type"], unit["KillMode"]) == ("notify", "mixed")
    assert int(unit["TimeoutStopSec"]) >= drain + 15
    name, port = f"twinpool-test-{os.getpid()}", free_port()
    variables = {"NOTIFY_SOCKET": f"@{name}", "TWINPOOL_MODEL": target.name}
    variables |= {"TWINPOOL_PORT": str(port), "TWINPOOL_DECODE_WORKERS": "0"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.settimeout(120)
        with running(*unit["ExecStart"].split()[1:], env=os.environ | variables) as process:
            assert manager.recv(100) == b"READY=1"
            assert Server(process, port).status() == 200
            process.terminate()
            assert process.wait(20) == 0  # Or systemd would call the stop a failure.


@pytest.fixture
def promtool(need):
    program = need(shutil.which("promtool"), "prometheus")
    return lambda *words: subprocess.run([program, *words], check=True)


def test_each_alert_fires_and_says_what_to_do(promtool):
    tests = Path(__file__).with_name("alerts.test.yaml")
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", tests)
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    cases = [
        case
        for test in yaml.safe_load(tests.read_text())["tests"]
        for case in test["alert_rule_test"]
    ]
    fired = {case["alertname"] for case in cases if case["exp_alerts"]}
    assert fired == {rule["alert"] for rule in group["rules"] if rule["annotations"]["action"]}


@pytest.mark.parametrize("components", [[], ["groups"], ["groups", "shared-models"]])
def test_the_kubernetes_manifests_keep_to_their_schemas(need, tmp_path, components):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    with (folder / "kustomization.yaml").open("a") as file:
        file.write(f"components: {components}")
    kubectl = need(
        shutil.which("kubectl"), "kubernetes-client", "micromamba install -c conda-forge"
    )
    built = subprocess.run([kubectl, "kustomize", folder], capture_output=True, check=True)
    manifests = {(m["kind"], m["metadata"]["name"]): m for m in yaml.safe_load_all(built.stdout)}
    monitor = manifests.pop(("ServiceMonitor", "twinpool"))["spec"]  # Not one of Kubernetes' own.
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    watched = manifests["Service", "bridge"]
    assert monitor["selector"]["matchLabels"].items() <= watched["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in watched["spec"]["ports"]]
    has_groups, shares_models = "groups" in components, "shared-models" in components
    assert len(manifests) == 13 + 3 * has_groups + shares_models
    assert (("PersistentVolumeClaim", "models") in manifests) == shares_models
    pods = [
        m["spec"]["template"]["spec"] for m in manifests.values() if "template" in m.get("spec", ())
    ]
    assert len(pods) == 3 + has_groups
    for pod in pods:
        (container,), volumes = pod["containers"], {v["name"]: v for v in pod["volumes"]}
        mounted = {
            mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]
        }
        assert container["securityContext"]["readOnlyRootFilesystem"] and "/tmp" in mounted
        assert ("persistentVolumeClaim" if shares_models else "emptyDir") in mounted["/models"]
    (decode,) = manifests["Deployment", "decode"]["spec"]["template"]["spec"]["containers"]
    assert decode["resources"]["limits"]["nvidia.com/gpu"] == 1 + has_groups
    if has_groups:
        (rank,) = manifests["StatefulSet", "ranks"]["spec"]["template"]["spec"]["containers"]
        assert (rank["image"], rank["envFrom"]) == (decode["image"], decode["envFrom"])
