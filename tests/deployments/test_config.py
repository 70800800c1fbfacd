import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, RayActorOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.cli.private_ray import FAST, FIRM
from deployments.graph import build
from deployments.proxy.settings import ProxySettings
from deployments.settings import Settings
from model.checkpoint import Checkpoint
from model.device import choose_device
from model.errors import ModelError
from tests.checkpoints import SMOL

ROOT = Path(__file__).parents[2]
CONFIG = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
(APPLICATION,) = CONFIG["applications"]
DEPLOYMENTS = {deployment["name"]: deployment for deployment in APPLICATION["deployments"]}


def built_deployments(settings):
    """Each deployment is given the next one as its last argument."""
    built, application = {}, build(settings)
    while deployment := getattr(application, "_bound_deployment", None):
        built[deployment.name], application = deployment, deployment.init_args[-1]
    return built


def test_ray_knows_every_key_of_the_config():
    """It would ignore a misspelt one."""
    ServeDeploySchema.model_validate(CONFIG)
    parts = [(CONFIG, ServeDeploySchema), (APPLICATION, ServeApplicationSchema)]
    for deployment in APPLICATION["deployments"]:
        parts += [(deployment, DeploymentSchema), (deployment["autoscaling_config"], AutoscalingConfig)]
        parts.append((deployment["ray_actor_options"], RayActorOptionsSchema))
    assert not [key for given, schema in parts for key in given if key not in schema.model_fields]
    assert [deployment["name"] for deployment in APPLICATION["deployments"]] == ["tokenizer", "model", "sampler"]


def test_the_proxys_config_builds_and_ray_knows_its_keys():
    config = ServeDeploySchema.model_validate(given := yaml.safe_load((ROOT / "deploy/proxy.yaml").read_text()))
    (application,), (deployment,) = config.applications, given["applications"][0]["deployments"]
    built = resolve_name(application.import_path)(ProxySettings(**application.args))
    assert built._bound_deployment.name == deployment["name"]
    assert deployment.keys() <= DeploymentSchema.model_fields.keys()
    assert deployment["autoscaling_config"].keys() <= AutoscalingConfig.model_fields.keys()


def test_the_config_serves_as_the_command_does():
    assert Settings(**APPLICATION["args"]) == Settings()
    assert APPLICATION["runtime_env"]["env_vars"] == FAST


def test_a_stopping_replica_has_time_to_finish_any_reply():
    for name in ("tokenizer", "model"):
        assert DEPLOYMENTS[name]["graceful_shutdown_timeout_s"] >= APPLICATION["args"]["request_timeout"]


def test_an_unknown_setting_is_an_error():
    with pytest.raises(ValidationError, match="blocklists"):
        Settings(blocklists=["list.txt"])


def test_the_manifest_holds_the_same_config():
    manifest = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())["spec"]
    expected = CONFIG | {"http_options": CONFIG["http_options"] | {"host": "0.0.0.0"}}
    assert yaml.safe_load(manifest["serveConfigV2"]) == expected, "run `make deploy/rayservice.yaml`"
    assert f"\nray=={manifest['rayClusterConfig']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_manifest_gives_the_proxy_its_settings_and_an_old_cluster_its_time():
    manifest = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())["spec"]
    cluster = manifest["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        assert (FAST | FIRM).items() <= {each["name"]: each.get("value") for each in container["env"]}.items()
    assert manifest["rayClusterDeletionDelaySeconds"] > APPLICATION["args"]["request_timeout"]
    model = DEPLOYMENTS["model"]
    assert model["max_replicas_per_node"] == 1
    most_at_once = model["autoscaling_config"]["max_replicas"] * (1 + model["max_surge_percent"] / 100)
    assert cluster["workerGroupSpecs"][0]["maxReplicas"] >= most_at_once


def test_the_command_has_the_configs_health_checks():
    built = built_deployments(Settings(model=str(ROOT)))
    assert built.keys() == DEPLOYMENTS.keys()
    for name, deployment in built.items():
        for key in ("health_check_period_s", "health_check_timeout_s"):
            assert getattr(deployment._deployment_config, key) == DEPLOYMENTS[name][key]


def test_every_replica_is_given_the_commit_that_a_branch_had_at_first():
    commit = Checkpoint(SMOL).folder.name
    assert re.fullmatch("[0-9a-f]{40}", commit)
    built = built_deployments(Settings(model=SMOL, revision="main"))
    assert [deployment.init_args[0].revision for deployment in built.values()] == [commit] * 3


def test_a_replica_uses_only_a_gpu_that_ray_gave_it():
    assert choose_device("auto", "auto", has_gpu=False) == "cpu"
    with pytest.raises(ModelError, match="set num_gpus"):
        choose_device("cuda", "auto", has_gpu=False)
