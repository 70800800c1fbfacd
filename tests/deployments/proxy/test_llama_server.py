"""The command `bridle proxy` before a real llama-server, through the openai package."""

import httpx
import openai
import pytest

from tests.deployments.upstream import tiny
from tests.servers import BIN, free_port, server

pytestmark = [tiny.needs_llama_server, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
GREEDY = {"model": "m", "temperature": 0, "extra_body": {"mirostat": 0}}


@pytest.fixture(scope="module")
def metrics_port():
    return free_port()


@pytest.fixture(scope="module")
def client(tmp_path_factory, metrics_port):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "policy.yaml").write_text(
        "format: 1\nrules: [{name: a, phrases: [blue moon]}, {name: b, kinds: [email]}]"
    )
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with tiny.Llama(tiny.write_gguf(folder / "tiny.gguf"), "--jinja", "--chat-template", template) as llama:
        command = [BIN / "bridle", "proxy", f"{llama.url}/v1", "--policy=policy.yaml", "--metrics-port", metrics_port]
        with server(command, "ready at", cwd=folder) as running:
            yield openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize(
    ("prompt", "most", "expected"),
    [("A", 9, " [redacted]."), ("D", 9, " [redacted]."), ("D", 2, " "), ("B", 9, " cat.")],
)
def test_each_route_whole_and_streamed(client, prompt, most, expected):
    messages, limited = [{"role": "user", "content": prompt}], GREEDY | {"max_tokens": most}
    texts = [
        client.completions.create(prompt=prompt, **limited).choices[0].text,
        "".join(each.choices[0].text for each in client.completions.create(prompt=prompt, stream=True, **limited)),
        client.chat.completions.create(messages=messages, **limited).choices[0].message.content,
        client.responses.create(input=prompt, max_output_tokens=most, **GREEDY).output_text,
    ]
    chunks = client.chat.completions.create(messages=messages, stream=True, **limited)
    texts.append("".join(each.choices[0].delta.content or "" for each in chunks))
    *events, last = client.responses.create(input=prompt, max_output_tokens=most, stream=True, **GREEDY)
    texts += ["".join(each.delta for each in events if each.type.endswith(".delta")), last.response.output_text]
    assert texts == [expected] * 7


def test_its_tokens_and_its_own_fields_give_nothing_away(client, metrics_port):
    fields = {"prompt": "A", "temperature": 0, "mirostat": 0, "logprobs": 2, "verbose": True, "return_tokens": True}
    for stream in (False, True):
        text = httpx.post(f"{client.base_url}completions", json=fields | {"stream": stream}).text
        assert "[redacted]" in text
        assert "moon" not in text
        assert f"[{tiny.id_of(' blue')}" not in text
    assert client.completions.create(prompt="B", logprobs=2, **GREEDY).choices[0].logprobs.content[0]["token"] == " cat"
    assert len(client.models.list().data) == 1
    assert 'ray_bridle_hits_total{action="redact"' in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text
