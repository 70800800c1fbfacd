from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, RayActorOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.cli.private_ray import FAST
from deployments.model.loading import _choose_device
from deployments.settings import Settings
from model.errors import ModelError

ROOT = Path(__file__).parents[2]
CONFIG = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
(APPLICATION,) = CONFIG["applications"]


def test_ray_knows_every_key_of_the_config():
    """It would ignore a misspelt one."""
    ServeDeploySchema.model_validate(CONFIG)
    parts = [(CONFIG, ServeDeploySchema), (APPLICATION, ServeApplicationSchema)]
    for deployment in APPLICATION["deployments"]:
        parts += [(deployment, DeploymentSchema), (deployment["autoscaling_config"], AutoscalingConfig)]
        parts.append((deployment["ray_actor_options"], RayActorOptionsSchema))
    assert not [key for given, schema in parts for key in given if key not in schema.model_fields]
    assert [deployment["name"] for deployment in APPLICATION["deployments"]] == ["tokenizer", "model", "sampler"]


def test_the_config_serves_as_the_command_does():
    assert Settings(**APPLICATION["args"]) == Settings()
    assert APPLICATION["runtime_env"]["env_vars"] == FAST


def test_an_unknown_setting_is_an_error():
    with pytest.raises(ValidationError, match="blocklists"):
        Settings(blocklists=["list.txt"])


def test_the_manifest_holds_the_same_config():
    manifest = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())["spec"]
    expected = CONFIG | {"http_options": CONFIG["http_options"] | {"host": "0.0.0.0"}}
    assert yaml.safe_load(manifest["serveConfigV2"]) == expected, "run `make deploy/rayservice.yaml`"
    assert f"\nray=={manifest['rayClusterConfig']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_a_replica_uses_only_a_gpu_that_ray_gave_it():
    assert _choose_device("auto", has_gpu=False) == "cpu"
    with pytest.raises(ModelError, match="set num_gpus"):
        _choose_device("cuda", has_gpu=False)
