import json

import pytest

from decoding import Guard
from tests.deployments.policy.assistant import CARD, EXAMPLE, HERMES, MODES, TOOLS, assistant, called, user
from tests.dialects import ask

VALUES = {"private_values": {"NAME": ["Ana Silva"], "BORN": ["12 March 1980"]}}
SAID, READ = "ANA-silva, 12 march 1980.", "[NAME], [BORN]."


@pytest.fixture
def model(stage, tmp_path):
    return assistant(stage, tmp_path, ["name: a, kinds: [card]"], audit_log=tmp_path / "log", audit_context=True)


@pytest.mark.parametrize("mode", [*MODES, {"on_block": "report", "match": "words", "allowed_phrases": ["Ana Silva"]}])
def test_each_is_redacted_as_its_label_whatever_the_request_says_of_its_other_entries(model, mode):
    assert ask(model.says(SAID), **VALUES, **mode)[1] == READ
    assert model.hits == [
        {"choice": 0, "at": at, "rule": "request", "action": "redact", "label": label}
        for at, label in ((0, "NAME"), (8, "BORN"))
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/generate", {"messages": [user("hi")], "logprobs": 1}),
        ("/v1/completions", {"prompt": "hi", "logprobs": 1, "max_tokens": 50}),
        ("/v1/chat/completions", {"messages": [user("hi")], "logprobs": True}),
        ("/v1/responses", {"input": "hi"}),
    ],
)
def test_no_value_is_in_a_reply_a_log_or_a_metric(model, tmp_path, caplog, route, fields, stream):
    reply = model.says(SAID).served.post(route, **fields, **VALUES, temperature=0, stream=stream).text
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(each["label"], each["entry"], each["context"]) for each in lines] == [
        (label, None, READ) for label in ("NAME", "BORN")
    ]
    assert "[NAME]" in reply
    everything = f"{reply} {caplog.text} {model.served.recorder.hits}".lower()
    assert ("silva" in everything, "march" in everything) == (False, False)


def test_named_tools_still_get_them(model):
    calls = [called("transfer", to="Ana Silva"), called("open_ticket", note="Ana Silva")]
    made = ask(model.says(HERMES.calls(*calls)), tools=TOOLS, private_except_tools=["transfer"], **VALUES)[2]
    assert made == [calls[0], called("open_ticket", note="[NAME]")]


def test_a_label_that_is_itself_a_value_does_not_end_the_reply(model):
    assert ask(model.says("Mr Name left"), private_values={"NAME": ["Name"]})[1:] == ("Mr […] left", [], "stop")


@pytest.mark.parametrize(
    "values",
    [
        ["Ana Silva"],
        {"Ana Silva!": ["x"]},
        {"NAME": ["Ana Silva", " * "]},
        {"NAME": [{"Ana Silva": 1}]},
        {"NAME": ["Ana Silva" * 200]},
    ],
)
def test_no_error_quotes_a_value(model, values):
    refused = model.post(private_values=values)
    assert refused.status_code == 400
    assert "private_values" in refused.text
    assert "Silva" not in refused.text


@pytest.mark.parametrize("mode", MODES)
def test_a_value_is_still_hidden_where_the_operator_redacts_a_part_of_it(stage, tmp_path, mode):
    values = {"HOME": ["12 Chase Road"], "NAME": ["chase miller"], "CARD": [CARD], "PIN": ["Secret*"]}
    model = assistant(stage, tmp_path).says(f"Chase Miller, 12 Chase Road, {CARD}, Chase, Secretary")
    assert ask(model, private_values=values, **mode)[1] == "[NAME], [HOME], [CARD], another bank, Secretary"


def test_so_it_is_in_text_from_elsewhere(stage, tmp_path):
    values = {"private_values": {"NAME": ["Chase Miller"]}}
    assert Guard(EXAMPLE, **values).check("Hi Chase Miller").text == "Hi [NAME]"
    assert (
        assistant(stage, tmp_path).served.post("/check", text="Hi Chase Miller", **values).json()["text"] == "Hi [NAME]"
    )
