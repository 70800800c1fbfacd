"""The Compose file and the manifest, as far as they can be checked with no Docker and no cluster."""

import argparse
from pathlib import Path

import pytest
import yaml

from deployments.cli import serve
from deployments.cli.flags import read_settings
from deployments.settings import Settings
from deployments.upstream.server import KEY_VARIABLE

ROOT = Path(__file__).parents[3]


def from_compose():
    bridle, engine = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"].values()
    assert "ports" not in engine
    return bridle["command"], bridle["environment"], engine["command"], engine["environment"]


def from_manifest():
    parts = yaml.safe_load_all((ROOT / "deploy/vllm.yaml").read_text())
    specs = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in parts}
    pods = [specs["Deployment", name]["template"] for name in ("bridle", "engine")]
    fence = specs["NetworkPolicy", "engine"]
    assert (
        fence["podSelector"]["matchLabels"] == specs["Service", "engine"]["selector"] == pods[1]["metadata"]["labels"]
    )
    assert fence["ingress"] == [{"from": [{"podSelector": {"matchLabels": pods[0]["metadata"]["labels"]}}]}]
    bridle, engine = (pod["spec"]["containers"][0] for pod in pods)
    ours, theirs = ({each["name"]: each["valueFrom"] for each in one["env"]} for one in (bridle, engine))
    return bridle["command"], ours, engine["args"], theirs


@pytest.mark.parametrize("read", [from_compose, from_manifest])
def test_bridle_takes_its_command_and_agrees_with_the_engine(read):
    command, environment, engines_flags, engines_environment = read()
    serve.add_arguments(parser := argparse.ArgumentParser())
    settings = read_settings(parser.parse_args(command[2:]), Settings)
    assert settings.upstream == ("http://engine:8000",)
    assert f"--max-num-seqs={settings.max_batch_size}" in engines_flags
    assert environment[KEY_VARIABLE] == engines_environment["VLLM_API_KEY"] != environment["BRIDLE_API_KEY"]


def test_the_serve_config_takes_the_engine_in_its_comment():
    text = (ROOT / "serve_config.yaml").read_text().replace("# upstream:", "upstream:")
    assert Settings(**yaml.safe_load(text)["applications"][0]["args"]).upstream == ("http://engine:8000",)
