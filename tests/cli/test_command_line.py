"""Variables, --help, --version, and the options that the docs name."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from processes import TWINPOOL
from surface import subcommands
from twinpool.cli.main import app

ROOT = Path(__file__).parents[2]
COMMANDS = dict(subcommands())
OPTIONS = [each for command in COMMANDS.values() for each in command.params]


def parsed(command, *words):
    return COMMANDS[command].make_context(command, list(words)).params


def service_links(service, host):
    """As Kubernetes' documentation lists them, for a Service with one named port."""
    name, url = service.upper().replace("-", "_"), f"tcp://{host}:8123"
    ends = {"SERVICE_HOST": host, "SERVICE_PORT": "8123", "SERVICE_PORT_HTTP": "8123", "PORT": url}
    ends |= {"PORT_8123_TCP": url, "PORT_8123_TCP_PROTO": "tcp", "PORT_8123_TCP_PORT": "8123"}
    return {f"{name}_{end}": value for end, value in (ends | {"PORT_8123_TCP_ADDR": host}).items()}


@pytest.mark.parametrize("host", ["10.0.0.7", "[fd00::7]"])
@pytest.mark.parametrize("command", ["serve", "router", "prefill", "decode"])
def test_service_links_change_no_option(monkeypatch, command, host):
    usual = parsed(command)
    for service in "", "-bridge", "-router", "-prefill", "-decode", "-host", "-model":
        for name, value in service_links(f"twinpool{service}", host).items():
            monkeypatch.setenv(name, value)
    assert parsed(command) == usual


def test_real_addresses_and_ports_are_kept_beside_service_links(monkeypatch):
    address = "tcp://10.0.0.7:8100"
    own = {"TWINPOOL_ROUTER": address, "TWINPOOL_BRIDGE": address, "TWINPOOL_PORT": "9000"}
    for name, value in (service_links("twinpool", "10.0.0.7") | own).items():
        monkeypatch.setenv(name, value)
    assert parsed("decode")["router"] == parsed("router")["bridge"] == address
    assert parsed("router")["port"] == 9000


@pytest.mark.parametrize(
    ("name", "value"),
    [("PORT", "http"), ("PORT", "tcp://"), ("DECODE_MEMORY", "lots"), ("LOG_FORMAT", "xml")],
)
def test_a_bad_variable_is_named(name, value):
    ran = CliRunner().invoke(app, ["serve", "./nowhere"], env={f"TWINPOOL_{name}": value})
    assert ran.exit_code == 2 and f"TWINPOOL_{name}" in ran.output


def test_a_bad_option_is_not_blamed_on_its_variable():
    ran = CliRunner().invoke(app, ["serve", "--port", "x"], env={"TWINPOOL_PORT": "9000"})
    assert ran.exit_code == 2 and "--port" in ran.output and "TWINPOOL_PORT" not in ran.output


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["serve", "--nope"], 2, "--nope"),
        (["decode", "--memory", "lots"], 2, "is not a size"),
        (["router", "./nowhere", "--port", "0"], 1, "there is no folder"),
    ],
)
def test_a_failed_start_is_one_json_object(words, status, cause):
    ran = subprocess.run([*TWINPOOL, *words, "--log-format", "json"], capture_output=True)
    record = json.loads(ran.stdout + ran.stderr)
    assert (ran.returncode, record["level"]) == (status, "critical") and cause in record["message"]


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    ran = CliRunner().invoke(app, ["--version"])
    assert (ran.exit_code, ran.output) == (0, f"twinpool {version}\n")


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "cache"])
def test_help_is_readable_at_80_columns(name):
    shown = CliRunner().invoke(app, [*name.split(), "--help"], env={"COLUMNS": "80"}).output
    assert max(map(len, shown.splitlines())) <= 80
    for option in COMMANDS[name].params:
        if not option.hidden:
            # The first 60 characters of its text fit on one line.
            assert option.help[:60] in shown
            assert option.param_type_name == "argument" or f"│ {option.opts[0]} " in shown


@pytest.mark.parametrize("name", ["serve", "router", "prefill", "decode", "bench", "plan"])
def test_long_help_comes_in_named_panels(name):
    shown = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).output
    panels = dict(re.findall(r"╭─ (.*?) ─(.*?)╰", shown, re.S))
    assert len(panels) >= 4 and "Options" not in panels
    assert max(panel.count("│ --") for panel in panels.values()) <= 8


@pytest.mark.parametrize(("words", "listed"), [([], "serve"), (["cache"], "remove")])
def test_a_groups_help_lists_its_commands_and_gives_no_flag_a_value(words, listed):
    for asked in words, [*words, "--help"]:
        shown = CliRunner().invoke(app, asked).output
        assert f"│ {listed} " in shown and "bool" not in shown


def test_help_names_each_variable_that_breaks_the_rule():
    shown = CliRunner().invoke(app, ["status", "--help"], env={"COLUMNS": "100"}).output
    assert "TWINPOOL_STATUS_WATCH" in shown and "--api-key is TWINPOOL_API_KEY" in shown


def test_all_that_the_migration_page_names_of_ours_exists():
    page = (ROOT / "docs/migrating.md").read_text().partition("## What has no equivalent")[0]
    # Theirs are the first column, the example's first line, and Ollama's own commands.
    ours = re.sub(r"^(\|[^|]*|vllm .*)|`ollama [^`]*`", "", page, flags=re.M)
    flags, variables = set(re.findall(r"--\w[\w-]+", ours)), re.findall(r"TWINPOOL_\w+", ours)
    assert len(flags) > 20
    assert flags - {flag for each in COMMANDS["serve"].params for flag in each.opts} == set()
    assert set(variables) - {each.envvar for each in OPTIONS} == {"TWINPOOL_CACHE"}
    assert set(re.findall(r"(?:`|^)twinpool ((?:cache )?\w+)", ours)) <= COMMANDS.keys()


@pytest.mark.parametrize("name", ["serve", "router", "prefill", "decode"])
def test_the_manual_has_every_option(name):
    documented = set(re.findall(r"--[\w-]+", (ROOT / "docs/cli.md").read_text()))
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert {each.opts[0] for each in options if not each.hidden} - documented == set()
