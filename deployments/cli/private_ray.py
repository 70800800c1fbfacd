"""A one-machine Ray that joins no cluster, contacts nothing outside, and leaves no process behind."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import psutil

from deployments.cli.errors import CommandError
from deployments.cli.ray_process import prepare_process
from deployments.cluster.condition import own_error_in
from deployments.settings import Settings

PRIVATE = {
    "RAY_AUTH_MODE": "token",  # Every replica opens a port that unpickles what it gets.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's own ports then listen on the loopback address.
}
# These make a hop cheaper. docs/performance.md says how.
FAST = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**28),
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}
# Otherwise a hung replica keeps its place until its graceful_shutdown_timeout_s has passed.
FIRM = {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}
TIDY = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",  # At its usual pace, the controller takes 4% of a core.
    "RAY_worker_niceness": "0",  # Ray would let every other program on the machine go before the replicas.
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller warns of its own calls.
}
# A worker that starts before it is needed lacks the setup hook, so it would never be used.
QUICK = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# On a very busy machine, each of Ray's processes can take minutes to import its modules.
PATIENT = {
    "RAY_gcs_server_port_wait_time_s": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "300",
}
MOST_STARTS, NOTICE_SECONDS = 5, 15.0
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "runtime_env_agent_port")
UNUSED_PORT = -1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
VITAL_PROCESSES = ("gcs_server", "raylet")


@contextmanager
def private_ray(model_replicas: int, metrics_port: int | None) -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal all raise `KeyboardInterrupt` within it."""
    _catch_signals()
    with tempfile.TemporaryDirectory(prefix="bridle-") as folder:
        _move_home(Path(folder))
        os.environ.update(FAST | FIRM | TIDY | QUICK | PATIENT | dict(os.environ) | PRIVATE)
        # Workers get this folder on their path, where a user's `model.py` would shadow ours.
        with chdir(tempfile.mkdtemp(dir=folder)):
            try:
                _patiently(partial(_start_ray, max(os.cpu_count() or 1, model_replicas + 1), metrics_port))
                _catch_signals()  # Again, since Ray has put its own handler in.
                yield
            finally:
                for number in STOP_SIGNALS:  # A second one would cut the clean-up short.
                    signal.signal(number, signal.SIG_IGN)
                _stop_ray()


def serve_graph(settings: Settings, host: str, port: int, model_replicas: int) -> None:
    import ray

    prepare_process()
    from ray import serve

    from deployments.graph import bind

    options: dict[str, Any] = {"max_constructor_retry_count": 1}
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if settings.device == "cuda" and not gpus:
        raise CommandError("--device is cuda, and Ray finds no GPU on this machine")
    if gpus and not settings.upstream and settings.device != "cpu" and not settings.precision.startswith("int"):
        options["ray_actor_options"] = {"num_cpus": 0.5, "num_gpus": 1}
        model_replicas = min(model_replicas, gpus)
    if model_replicas > 1:
        options["autoscaling_config"] = {
            "max_replicas": model_replicas,
            "target_ongoing_requests": max(settings.max_batch_size // 2, 1),
            "upscale_delay_s": 5,
            "policy": {"policy_function": "deployments.model.autoscaling:by_rows"},
        }
    _patiently(lambda _: serve.start(http_options={"host": host, "port": port}, logging_config=LOGGING))
    try:
        serve.run(bind(settings, options), name="bridle", logging_config=LOGGING)
    except RuntimeError as error:
        raise CommandError(own_error_in(str(error)) or f"the graph did not start: {error}") from None


def wait_while_ray_lives() -> NoReturn:
    """Raises `CommandError` when a process ends that Ray cannot replace. A signal lets running requests finish."""
    try:
        _watch_vital_processes()
    except KeyboardInterrupt:
        with suppress(Exception):  # The signal may have ended Ray's processes too, or closed the terminal.
            asyncio.run(_drain())
        raise


async def _drain() -> None:
    """Each request ends by its own timeout at the latest. A second signal ends the wait."""
    from ray import serve

    tokenizer = serve.get_deployment_handle("tokenizer", "bridle", _check_exists=False)
    print("stopping once the running requests have finished; press Ctrl-C to stop now", flush=True)
    drained = asyncio.ensure_future(tokenizer.drain.remote())
    while not drained.done() and set(VITAL_PROCESSES) <= set(map(_name_of, psutil.Process().children(recursive=True))):
        await asyncio.wait([drained], timeout=1)


def _watch_vital_processes() -> NoReturn:
    children = psutil.Process().children(recursive=True)
    vital = {name: process for process in children if (name := _name_of(process)) in VITAL_PROCESSES}
    while True:
        time.sleep(1)
        for name, process in vital.items():
            if not _name_of(process):
                _end(children)  # Those that the raylet started are no longer this process's descendants.
                raise CommandError(f"Ray's {name} process has ended, so the server stops; see the logs in /tmp/ray")
        children = psutil.Process().children(recursive=True)


def _start_ray(cpus: int, metrics_port: int | None, is_retry: bool) -> None:
    import ray  # Only now, since it reads the environment as it loads.
    from ray._private import services

    if is_retry:
        _stop_ray()
    # A signal to our whole process group, as `timeout` sends, would otherwise end Ray under the running requests.
    own_groups = patch.object(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0))
    with own_groups, _chosen_agent_ports() if is_retry else nullcontext():
        ray.init(
            address="local",
            num_cpus=cpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"worker_process_setup_hook": f"{prepare_process.__module__}.{prepare_process.__name__}"},
            _metrics_export_port=metrics_port,
        )


def _stop_ray() -> None:
    import ray

    processes = psutil.Process().children(recursive=True)
    ray.shutdown()
    _end(processes)


@contextmanager
def _chosen_agent_ports() -> Iterator[None]:
    """The raylet gives its agents 15 s to say which ports they took, and no setting changes that.

    It does not wait for ports that are known beforehand, but `ray.init` has no arguments for them.
    """
    from ray._private import services
    from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]

    usual = services.start_raylet

    def start_raylet(*arguments: Any, **options: Any) -> object:
        given = signature(usual).bind_partial(*arguments).arguments
        persist_port(given["session_dir"], given["node_id"], DASHBOARD_AGENT_LISTEN_PORT_NAME, UNUSED_PORT)
        with ExitStack() as sockets:
            for name in AGENT_PORTS:
                free = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
                options[name] = options[name] or free.getsockname()[1]
        return usual(*arguments, **options)

    with patch.object(services, "start_raylet", start_raylet):
        yield


def _patiently(start: Callable[[bool], object]) -> None:
    """Tries again whenever one of Ray's fixed time limits has passed. `start` is told whether it is a retry."""
    has_ended = threading.Event()

    def keep_saying_so() -> None:
        while not has_ended.wait(NOTICE_SECONDS):
            print(f"still waiting for Ray; the machine's load is {psutil.getloadavg()[0]:.0f}", flush=True)

    threading.Thread(target=keep_saying_so, daemon=True).start()
    try:
        for attempt in range(1, MOST_STARTS + 1):
            began = time.monotonic()
            try:
                start(attempt > 1)
                return
            except Exception as error:  # Ray has no one type for its start-up timeouts.
                cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
                was_slow = "timed out" in cause.lower() or time.monotonic() - began > NOTICE_SECONDS
                if not was_slow or attempt == MOST_STARTS:
                    raise CommandError(f"Ray did not start; see the logs in /tmp/ray ({cause})") from None
                print("Ray was too slow to start, as it can be on a busy machine; trying again", flush=True)
    finally:
        has_ended.set()


def _name_of(process: psutil.Process) -> str | None:
    """None once it has ended."""
    with suppress(psutil.NoSuchProcess):
        return process.name() if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else None
    return None


def _catch_signals() -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)


def _move_home(home: Path) -> None:
    """A head node asks the cloud metadata addresses where it runs, unless its home folder has this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(0o700)
    (home / ".ray" / "auth_token").touch(0o600)
    (home / ".ray" / "auth_token").write_text(secrets.token_hex(32))
    # Caches stay where they were.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
    os.environ["HOME"] = str(home)


def _end(processes: list[psutil.Process]) -> None:
    _, alive = psutil.wait_procs(processes, timeout=1)
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(alive, timeout=5)
