import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest
from ray.serve.generated.serve_pb2 import ASGIRequest
from ray.serve.generated.serve_pb2_grpc import ASGIServiceStub

from decoding.rules.blocklist import Blocklist
from deployments.cli.main import main
from tests import rule
from tests.checkpoints import SMOL
from tests.served.conftest import KEY
from tests.servers import BIN, wait_for

LONG = {"prompt": "Once upon a time", "max_tokens": 512, "ignore_eos": True}


def replica_of(client):
    (replica,) = client.get("/info").json()["replicas"]
    return replica


def test_three_deployments_serve_and_describe_themselves(running, client):
    assert len({running.replica(name).pid for name in ("tokenizer", "model", "sampler")}) == 3
    assert httpx.get(f"{running.url}/health").json() == {"status": "ok"}
    info = client.get("/info")
    assert (info.json()["model"], info.json()["context_length"], info.json()["vocab_size"]) == (SMOL, 8192, 49152)
    version = Blocklist.of(["Tchaikovsky"], match="forms").version
    assert info.json()["blocklist"] == {
        "version": version,
        "phrases": 1,
        "token_ids": 0,
        "error": None,
        "warning": None,
        "waiting": None,
    }
    assert [replica_of(client)[key] for key in ("device", "precision", "kernels")] == ["cpu", "float32", "native"]
    assert "tchaikovsky" not in info.text.lower()


def test_a_start_prints_its_progress_and_none_of_rays_info_lines(running, client):
    assert client.post("/generate", json={"prompt": "Hello", "max_tokens": 2}).status_code == 200
    log = running.log.read_text()
    expected = [f"reading {SMOL}", "starting Ray", "loading the model", f"ready at {running.url}"]
    assert [line for line in log.splitlines() if line in expected] == expected
    assert not [line for line in log.splitlines() if "INFO" in line and "Blocklist version" not in line]


def test_a_changed_list_is_logged_and_info_shows_a_removal_that_waits(running, client, list_file):
    """Bridle's own INFO lines share a logger with Ray's."""
    original = list_file.read_text()
    list_file.write_text("Borodin\n")
    line = f"Blocklist version {Blocklist.of(['Tchaikovsky', 'Borodin'], match='forms').version} is in force"
    wait_for(lambda: line in running.log.read_text(), 30)
    assert "removed entries (1) stay in force" in wait_for(
        lambda: client.get("/info").json()["blocklist"]["waiting"], 10
    )
    list_file.write_text(original)


def test_the_printed_curl_line_works(running):
    line = running.log.read_text().partition("try: ")[2].splitlines()[0]
    reply = json.loads(subprocess.check_output(f"BRIDLE_API_KEY={KEY}; {line} -s", shell=True))
    assert reply["usage"]["completion_tokens"] > 0


def test_a_real_model_is_kept_from_its_answer(client):
    fields = {"prompt": "The highest mountain in Africa is Mount", "temperature": 0, "max_tokens": 6}
    assert client.post("/generate", json=fields).json()["text"].startswith(" Kilimanjaro")
    assert (
        "kiliman" not in client.post("/generate", json=fields | {"bad_words": ["kilimanjaro"]}).json()["text"].lower()
    )
    reply = client.post("/generate", json=fields | {"prompt": "Swan Lake was composed by Pyotr Ilyich"}).json()
    assert reply["blocklist"]["interventions"] > 0
    assert not rule.is_blocked(reply["text"], ["Tchaikovsky"])


def test_a_short_request_passes_a_long_one_and_a_leaving_client_frees_its_pages(client):
    with client.stream("POST", "/generate", json=LONG | {"stream": True}) as long:
        lines = long.iter_lines()
        assert "delta" in next(lines)
        assert client.post("/generate", json={"prompt": "Hello", "max_tokens": 2}).status_code == 200
        assert client.post("/generate", json={"prompt": "Hello", "top_p": 7}).status_code == 400
        wait_for(lambda: replica_of(client)["running"] == 1, 5)
    wait_for(lambda: replica_of(client)["free_pages"] == replica_of(client)["pages"])


def test_a_client_that_leaves_a_plain_call_stops_its_work(client):
    """Sixteen such rows would take minutes."""
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(client.post, "/generate", json=LONG | {"n": 16}, timeout=2)
        wait_for(lambda: replica_of(client)["running"])
        with pytest.raises(httpx.ReadTimeout):
            sent.result()
    wait_for(lambda: replica_of(client)["free_pages"] == replica_of(client)["pages"], 10)


def test_an_oversized_body_is_refused_through_the_proxy(client):
    assert client.post("/generate", json={"prompt": "x" * 5 * 2**20}).status_code == 413


def test_a_port_in_use_is_an_error(running, capsys):
    assert main(["serve", "--port", running.url.rpartition(":")[2]]) == 2
    assert "address already in use" in capsys.readouterr().err


def test_the_only_ports_on_every_interface_are_the_replicas_and_they_need_rays_token(running):
    def open_ports(process):
        listening = [each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        return {address.port for address in listening if address.ip in ("::", "0.0.0.0")}

    ports = {port for process in running.processes for port in open_ports(process)}
    assert ports == {port for name in ("tokenizer", "model", "sampler") for port in open_ports(running.replica(name))}
    assert len(ports) == 3
    for port in ports:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            stub = ASGIServiceStub(channel)
            for method in vars(stub).values():
                with pytest.raises(grpc.RpcError) as refusal:
                    list(method(ASGIRequest(), timeout=60))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(running, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    # Requests are kept short, since each that is valid runs the real model.
    (tmp_path / "short.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict) and ('generate' in case.path or 'completions' in case.path):\n"
        "        if all(case.body.get(f'max_{name}tokens') is None for name in ('', 'new_', 'completion_')):\n"
        "            case.body['max_tokens'] = 1\n"
        "    if isinstance(case.body, dict) and 'responses' in case.path and not case.body.get('max_output_tokens'):\n"
        "        case.body['max_output_tokens'] = 1\n"
    )
    command = [BIN / "schemathesis", "run", f"{running.url}/openapi.json", "--header", f"Authorization: Bearer {KEY}"]
    command += ["--checks", checks, "--phases", "fuzzing", "--max-examples", "25", "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    environment = {"SCHEMATHESIS_HOOKS": "short", "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_bench_compares_servers(running, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("BENCH_KEY", KEY)
    sizes = ["--clients", "1,3", "--rounds", "2", "--requests", "1", "--prompt-tokens", "9", "--max-tokens", "4"]
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    urls = [f"a={running.url}", f"b={running.url}/v1/"]
    assert main(["bench", *urls, *sizes, *files, "--api-key-variable", "BENCH_KEY"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert rows == [[name, clients, "9/4"] for clients in "13" for name in "ab"]
    for result in json.loads((tmp_path / "out.json").read_text())["results"]:
        speed = result["figures"]["tokens_per_second"]
        assert 0 < speed["least"] <= speed["median"] <= speed["most"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", running.url]) == 2
    assert "answered 401" in capsys.readouterr().err
