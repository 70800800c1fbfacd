"""The GPU benchmark, at a tiny size on the CPU, and the GPU Serve config."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, RayActorOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from benchmarks import gpu
from deployments.settings import Settings

ROOT = Path(__file__).parents[2]
TINY = ["--device", "cpu", "--sizes", "tiny"]


def test_the_command_runs_the_tests_and_times_each_back_end_without_ray_or_the_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    program = f"import sys; sys.modules['ray'] = None; from benchmarks.gpu import main; main({TINY})"
    printed = subprocess.run([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert re.search(r"\d\d (passed|skipped)", printed.stdout)
    rows = [line.strip("| ").split(" | ") for line in printed.stdout.splitlines() if line.startswith("| tiny")]
    assert [row[1] for row in rows] == [
        "transformers' generate",
        "Bridle's own network",
        "Bridle's transformers back end",
    ]
    assert all(float(row[column].replace(",", "")) > 0 for row in rows for column in (2, 3, 5, 6))
    assert rows[0][-1] == "1.00x"


def test_the_command_times_nothing_if_a_test_fails(monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "run", lambda command, cwd: subprocess.CompletedProcess(command, 1))
    with pytest.raises(SystemExit, match="The CUDA tests failed"):
        gpu.main(TINY)
    assert not capsys.readouterr().out


def test_without_a_gpu_the_command_says_how_to_try_it(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "--device cpu --sizes tiny" in capsys.readouterr().err


def test_the_gpu_config_is_valid_and_agrees_with_the_cpu_config():
    config, cpu_config = (
        yaml.safe_load((ROOT / name).read_text()) for name in ("deploy/gpu.yaml", "serve_config.yaml")
    )
    (application,), (cpu_application,) = config["applications"], cpu_config["applications"]
    ServeDeploySchema.model_validate(config)
    parts = [(config, ServeDeploySchema), (application, ServeApplicationSchema)]
    for deployment in application["deployments"]:
        parts += [(deployment, DeploymentSchema), (deployment["autoscaling_config"], AutoscalingConfig)]
        parts.append((deployment["ray_actor_options"], RayActorOptionsSchema))
    assert not [key for given, schema in parts for key in given if key not in schema.model_fields]

    settings, deployments = Settings(**application["args"]), {each["name"]: each for each in application["deployments"]}
    assert (settings.device, deployments["model"]["ray_actor_options"]["num_gpus"]) == ("cuda", 1)
    assert ("sampler" in deployments) == (settings.sampler == "deployment")
    assert deployments["model"]["max_ongoing_requests"] > settings.max_batch_size
    for key in ("import_path", "runtime_env"):
        assert application[key] == cpu_application[key]


def test_the_gpu_config_fits_a_worker_of_the_manifest():
    manifest, config = (
        yaml.safe_load((ROOT / "deploy" / name).read_text()) for name in ("rayservice.yaml", "gpu.yaml")
    )
    (workers,), (application,) = manifest["spec"]["rayClusterConfig"]["workerGroupSpecs"], config["applications"]
    asked = {each["name"]: each["ray_actor_options"]["num_cpus"] for each in application["deployments"]}
    # An update starts a second tokenizer before it stops the first.
    assert asked["model"] + 2 * asked["tokenizer"] <= float(workers["rayStartParams"]["num-cpus"])


def test_the_image_finds_the_driver_that_gke_mounts():
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 ", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
