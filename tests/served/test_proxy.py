"""The proxy before a real `bridle serve`, and `/check` on that server."""

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from tests.checkpoints import SMOL
from tests.deployments.proxy.rig import rig
from tests.served.conftest import KEY
from tests.served.test_openai_client import QUESTION, checked


def test_the_proxy_changes_nothing_but_the_match(running, client, tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDLE_UPSTREAM_API_KEY", KEY)
    fields = {"model": SMOL, "temperature": 0}
    direct = client.post("/v1/chat/completions", json=fields | {"messages": QUESTION, "max_tokens": 40}).json()
    expected = direct["choices"][0]["message"]["content"].replace("Paris", "[redacted]")
    assert "[redacted]" in expected
    with rig(tmp_path, "format: 1\nrules: [{name: a, phrases: [Paris]}]", url=f"{running.url}/v1") as proxy:
        chats, responses = proxy.openai.chat.completions, proxy.openai.responses
        whole = checked(ChatCompletion, chats.create(**fields, messages=QUESTION, max_tokens=40, logprobs=True))
        assert (whole.choices[0].message.content, whole.choices[0].logprobs) == (expected, None)
        assert whole.usage.total_tokens == direct["usage"]["total_tokens"]
        chunks = chats.create(**fields, messages=QUESTION, max_tokens=40, stream=True)
        assert "".join(checked(ChatCompletionChunk, each).choices[0].delta.content or "" for each in chunks) == expected
        asked = fields | {"input": QUESTION, "max_output_tokens": 40}
        status = client.post("/v1/responses", json=asked).json()["status"]
        with responses.stream(**asked) as stream:
            *events, last = stream
        assert "".join(each.delta for each in events if each.type.endswith(".delta")) == expected
        for response in (checked(Response, responses.create(**asked)), last.response):
            assert (response.output_text, response.status) == (expected, status)
        assert proxy.openai.models.retrieve(SMOL).id == SMOL
        assert proxy.post({}, model=SMOL, top_p=2).json()["error"]["param"] == "top_p"


def test_check_applies_the_list_file(client):
    assert client.post("/check", json={"text": "By Tchaikovsky."}).json()["text"] == "By [redacted]."
