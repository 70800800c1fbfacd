"""What is particular to a real llama-server, and the whole command in front of one."""

import json

import httpx
import pytest

from deployments.cli.main import main
from deployments.local import LocalModel
from model.errors import ModelError
from tests.deployments.upstream import tiny
from tests.deployments.upstream.tiny import Llama, needs_llama_server
from tests.servers import bridle, free_port, wait_for

KEY = "open-sesame"


@pytest.fixture
def recurrent(tmp_path):
    """The config of a model that Bridle's own engine refuses."""
    return tiny.write_folder(tmp_path, model_type="mamba", n_head=None, n_positions=None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "run it in vLLM or llama-server, and steer that with `bridle serve . --upstream URL`"),
        (["--upstream", "127.0.0.1:8080"], "begins with http://"),
        (["--upstream", f"http://me:{KEY}@127.0.0.1:9"], "put its key in BRIDLE_UPSTREAM_API_KEY"),
        (
            ["--upstream", "http://127.0.0.1:9", "--precision", "int8"],
            "--precision is a setting of Bridle's own engine",
        ),
        (["--upstream-model", "a"], "--upstream-model names a model of an upstream engine"),
    ],
)
def test_a_mistake_gets_one_line(recurrent, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(recurrent)
    assert main(["serve", ".", "--port", str(free_port()), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert KEY not in line


def test_an_encoder_decoder_is_refused(tmp_path):
    """Its reply so far, sent as part of a prompt, would go to the encoder."""
    with pytest.raises(ModelError, match="encoder-decoder"):
        LocalModel(tiny.write_folder(tmp_path, is_encoder_decoder=True), upstream="http://127.0.0.1:9")


@needs_llama_server
def test_another_vocabulary_and_scoring_are_refused(folder, other_folder, model_file, upstream, capsys):
    with Llama(model_file, "--no-slots") as llama:
        assert main(["serve", str(other_folder), "--port", str(free_port()), "--upstream", llama.url]) == 2
        assert "has another vocabulary" in capsys.readouterr().err
        with pytest.raises(ModelError, match="has another vocabulary"):
            LocalModel(other_folder, upstream=llama.url)
        with LocalModel(folder, upstream=f"{llama.url}/v1/") as model:
            reply = model.generate(prompt="E", temperature=0, max_tokens=12, blocked_phrases=["di"], on_block="mask")
            assert reply["text"] == " la" * 12
        error = upstream(upstream=llama.url).post("/v1/completions", prompt="AA", echo=True, logprobs=1).json()["error"]
        assert "llama-server gives no log-probabilities for a prompt" in error["message"]


@needs_llama_server
def test_a_stream_outlives_its_engine(recurrent, model_file, tmp_path):
    other_file = tiny.write_gguf(tmp_path / "other.gguf", tiny.swapped())
    with (
        Llama(model_file, "--api-key", KEY) as llama,
        bridle(recurrent, "--upstream", llama.url, env={"BRIDLE_UPSTREAM_API_KEY": KEY}) as running,
        httpx.Client(base_url=running.url, timeout=60) as client,
    ):
        wait_for(lambda: client.get("/info").json()["context_length"] == tiny.CONTEXT)
        # Beams take a request for each step, so the engine is sure to be needed after the first event.
        body = {"prompt": "E", "max_tokens": 120, "num_beams": 2, "stream": True}
        with client.stream("POST", "/generate", json=body) as response:
            lines = response.iter_lines()
            first = next(lines)
            llama.kill()
            assert client.post("/generate", json={"prompt": "A"}).status_code == 503
            wait_for(lambda: client.get("/health").status_code == 503)
            llama.start(other_file)
            wait_for(lambda: "has another vocabulary" in client.get("/health").text)
            llama.kill()
            llama.start()
            events = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
        assert "".join(event.get("delta", "") for event in events) == events[-1]["text"] == " la di" * 60
        wait_for(lambda: client.get("/health").status_code == 200)
        assert client.get("/info").json()["replicas"][0]["upstreams"][0]["engine"] == "llama-server"
        assert "has another vocabulary" in running.log.read_text()
        assert KEY not in running.log.read_text() + client.get("/info").text
