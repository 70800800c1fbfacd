"""A head and a worker node from `ray start`, on one machine, with `serve_config.yaml` deployed to them."""

import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from deployments.cli.private_ray import FAST, FIRM, PRIVATE, TIDY
from tests.servers import BIN, free_port, kill_all, wait_for

CONFIG = Path(__file__).parents[2] / "serve_config.yaml"
HEAD, WORKER = "127.0.0.2", "127.0.0.3"
NODE_PORTS = ("dashboard-agent-listen-port", "dashboard-agent-grpc-port", "runtime-env-agent-port")


class Cluster:
    def __init__(self, folder: Path, api_key: str) -> None:
        self.folder = folder
        self._port, self._gcs_port, self._dashboard = free_port(), free_port(), free_port()
        self._token = secrets.token_hex(32)
        self._bearer, self._deployed = {"Authorization": f"Bearer {self._token}"}, set[Path]()
        self._applications = f"http://127.0.0.1:{self._dashboard}/api/serve/applications/"
        self._http = httpx.Client(timeout=60)
        self._nodes: dict[str, psutil.Process] = {}
        self._metrics_ports = {HEAD: free_port(), WORKER: free_port()}
        self.url, self.headers = f"http://127.0.0.1:{self._port}", {"Authorization": f"Bearer {api_key}"}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, the head asks cloud metadata addresses.
        self._env = {
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
            **os.environ,
            **FAST,
            **FIRM,
            **PRIVATE,
            **TIDY,
            "HOME": str(folder),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "BRIDLE_API_KEY": api_key,
            "RAY_AUTH_TOKEN": self._token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_metrics_report_interval_ms": "2000",
        }

    def start_node(self, address: str) -> None:
        first_port = 20_000 if address == HEAD else 21_000
        options: dict[str, object] = {
            **{name: free_port() for name in NODE_PORTS},
            "node-ip-address": address,
            "metrics-export-port": self._metrics_ports[address],
            "min-worker-port": first_port,
            "max-worker-port": first_port + 999,
            "num-cpus": 2,
            "object-store-memory": 200 * 2**20,
        }
        if address == HEAD:
            options |= {"port": self._gcs_port, "dashboard-port": self._dashboard, "temp-dir": self.folder / "ray"}
            options |= {"resources": '{"head": 1}', "ray-client-server-port": free_port()}
        else:
            options["address"] = f"{HEAD}:{self._gcs_port}"
        command = [str(BIN / "ray"), "start", "--block", *["--head"] * (address == HEAD)]
        command += [f"--{name}={value}" for name, value in options.items()]
        log = self.folder / f"{address}.log"
        with log.open("w") as output:
            node = psutil.Popen(command, env=self._env, cwd=self.folder, stdout=output, stderr=output)
        self._nodes[address] = node
        wait_for(lambda: node.poll() is not None or "--block" in log.read_text())
        if node.poll() is not None:
            raise RuntimeError(log.read_text())

    def kill_node(self, address: str) -> None:
        if node := self._nodes.pop(address, None):
            with suppress(psutil.NoSuchProcess):
                kill_all([node, *node.children(recursive=True)])
            node.wait(30)

    def close(self) -> None:
        self.kill_node(WORKER)
        self.kill_node(HEAD)
        self._http.close()

    def deploy(self, args: Mapping[str, object], config_file: Path = CONFIG, **overrides: Mapping[str, Any]) -> None:
        """Deploys the config with these args, and with these options over each named deployment's."""
        config = yaml.safe_load(config_file.read_text())
        # Two proxies on one machine would share the port, and a stream cannot outlive its tokenizer.
        config |= {"proxy_location": "HeadOnly", "http_options": config["http_options"] | {"port": self._port}}
        (application,) = config["applications"]
        application["args"] |= args
        for deployment in application["deployments"]:
            for name, value in overrides.get(deployment["name"], {}).items():
                deployment[name] = deployment[name] | value if name == "autoscaling_config" else value
            if deployment["name"] == "tokenizer":
                deployment["ray_actor_options"]["resources"] = {"head": 0.1}
        if config_file in self._deployed:  # This is the request that `serve deploy` sends, after seconds of imports.
            self._http.put(self._applications, json=config, headers=self._bearer).raise_for_status()
            return
        self._deployed.add(config_file)
        path = self.folder / "serve_config.yaml"
        path.write_text(yaml.safe_dump(config))
        command = [str(BIN / "serve"), "deploy", str(path), "--address", f"http://127.0.0.1:{self._dashboard}"]
        subprocess.run(command, env=self._env, cwd=self.folder, check=True, capture_output=True)

    def application(self, may_have_failed: bool = False) -> dict[str, Any]:
        application: dict[str, Any] = self._ask_ray(self._applications).json()["applications"]["bridle"]
        if application["status"] == "DEPLOY_FAILED" and not may_have_failed:
            raise RuntimeError(str(application))
        return application

    def replicas(self, deployment: str, state: str | None = "RUNNING") -> list[dict[str, Any]]:
        replicas = self.application()["deployments"].get(deployment, {"replicas": []})["replicas"]
        return [replica for replica in replicas if state in (None, replica["state"])]

    def wait_until_running(self, **counts: int) -> None:
        """Until each named deployment has that many live replicas, and no other."""

        def is_settled() -> bool:
            application = self.application()
            listed = {name: application["deployments"].get(name, {"replicas": []})["replicas"] for name in counts}
            return application["status"] == "RUNNING" and all(
                len(listed[name]) == count and all(map(_is_live, listed[name])) for name, count in counts.items()
            )

        wait_for(is_settled, 180, pause=0.5)

    def info(self) -> dict[str, Any]:
        info: dict[str, Any] = self._http.get(f"{self.url}/info", headers=self.headers).raise_for_status().json()
        return info

    def metrics(self) -> str:
        return "".join(self._ask_ray(f"http://{node}:{self._metrics_ports[node]}/metrics").text for node in self._nodes)

    def _ask_ray(self, url: str) -> httpx.Response:
        return self._http.get(url, headers=self._bearer).raise_for_status()


def _is_live(replica: Mapping[str, Any]) -> bool:
    with suppress(psutil.NoSuchProcess):
        is_gone = psutil.Process(replica["pid"]).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
        return replica["state"] == "RUNNING" and not is_gone
    return False


@contextmanager
def two_nodes(api_key: str) -> Iterator[Cluster]:
    # A short path, since Ray's sockets lie under it.
    with tempfile.TemporaryDirectory(prefix="bridle-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder), api_key)
        try:
            cluster.start_node(HEAD)
            cluster.start_node(WORKER)
            yield cluster
        finally:
            cluster.close()
