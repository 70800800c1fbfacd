"""One real cluster, deployed with `serve deploy`. Each test deploys what it needs over the last one's."""

import hashlib
import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from safetensors.numpy import load_file, save_file

from decoding.rules.blocklist import Blocklist
from tests import rule
from tests.checkpoints import write_checkpoint
from tests.cluster.deployed import ENTRY, KEY, PHRASES, POLICY, PROMPT, STREAMS, Deployed
from tests.cluster.nodes import HEAD, WORKER, two_nodes
from tests.scripted import read_events
from tests.servers import wait_for

pytestmark = pytest.mark.timeout(420)

RELEASED = Path(__file__).parents[1] / "released/8fe4cd9"


def version_of(phrases, token_ids=()):
    return Blocklist.of(phrases, token_ids, match="forms").version


@pytest.fixture(scope="module")
def cluster():
    with two_nodes(KEY) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def deployed(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    write_checkpoint(folder / "model")
    (folder / "list.txt").write_text(f"{ENTRY}\n")
    deployed = Deployed(cluster, folder / "model", folder / "list.txt")
    deployed.deploy()
    with deployed.client:
        yield deployed


@pytest.fixture
def undisturbed(deployed):
    replies = deployed.undisturbed()
    # Where accents count, each is a part of its word, as any letter would be.
    accents = dict.fromkeys(rule.WITHOUT_ACCENTS, "x") if deployed.args.get("match_accents") else {}
    texts = [choice["text"].translate(accents) for choices in replies for choice in choices]
    assert not any(rule.is_blocked(text, PHRASES, PROMPT) for text in texts)
    assert all(len(choices[0]["token_ids"]) > 100 for choices in replies)
    return replies


@pytest.fixture
def policy(deployed):
    if "policy" not in deployed.args:
        deployed.deploy(args=deployed.write_policy())
    path = Path(deployed.args["policy"])
    path.write_text(POLICY)
    wait_for(lambda: deployed.three_es("north-key").json().get("text") == "-", pause=0.2)
    return path


def test_a_released_config_deploys_and_serves_a_released_model(cluster):
    cluster.deploy({"model": str(RELEASED / "character-model")}, RELEASED / "serve_config.yaml")
    cluster.wait_until_running(model=1, sampler=1, tokenizer=1)
    fields = {"prompt": "First Citizen:", "max_tokens": 200, "seed": 1, "bad_words": ["*e*"]}
    text = httpx.post(f"{cluster.url}/generate", json=fields, headers=cluster.headers, timeout=60).json()["text"]
    assert len(text) == 200
    assert set(text) <= set((RELEASED / "corpus.txt").read_text()) - set("eE")


def test_streams_resume_when_their_model_replica_is_killed(deployed, undisturbed):
    model, resumes = deployed.pid("model"), deployed.resumes()
    assert deployed.streams(lambda: os.kill(model, signal.SIGKILL)) == undisturbed
    deployed.cluster.wait_until_running(model=1, sampler=1)
    assert deployed.resumes() >= resumes + len(STREAMS)


def test_streams_stay_on_their_model_replica_when_the_sampler_is_killed(deployed, undisturbed):
    model, sampler, resumes = deployed.pid("model"), deployed.pid("sampler"), deployed.resumes()

    def kill_the_sampler():
        # Frozen first, so that no stream can end between the count and the kill.
        os.kill(sampler, signal.SIGSTOP)
        try:
            time.sleep(1.5)  # The model reports twice a second.
            assert [replica["running"] for replica in deployed.cluster.info()["replicas"]] == [len(STREAMS)]
        finally:
            os.kill(sampler, signal.SIGKILL)

    assert deployed.streams(kill_the_sampler) == undisturbed
    deployed.cluster.wait_until_running(model=1, sampler=1)
    assert deployed.pid("sampler") != sampler
    assert (deployed.pid("model"), deployed.resumes()) == (model, resumes)


def test_the_dashboard_asks_only_for_metrics_that_exist(deployed, undisturbed):
    """It needs earlier tests' streams and resume, since Ray exports a counter only once it has counted."""
    dashboard = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    wanted = set(re.findall(r"ray_\w+", queries))
    assert len(wanted) >= 16
    deployed.stream({"prompt": PROMPT, "max_tokens": 200, "logit_bias": {70: 100}})  # A repetition gets drafts.
    missing = wanted.copy()

    def has_seen_all():
        missing.difference_update(re.findall(r"^(\w+)\{", deployed.cluster.metrics(), re.M))
        return not missing

    with suppress(TimeoutError):
        wait_for(has_seen_all, 60, 1)
    assert not missing


def test_a_list_changes_under_load_and_a_broken_one_leaves_it_serving(deployed):
    replicas = [replica["pid"] for replica in deployed.cluster.replicas("model")]
    with deployed.load(2) as replies:
        deployed.list_file.with_suffix(".new").write_text(f"{ENTRY}\n*a*\n")
        deployed.list_file.with_suffix(".new").replace(deployed.list_file)
        wait_for(lambda: deployed.blocklist()["version"] == version_of([ENTRY, "*a*"]), pause=0.2)

        deployed.deploy(user_config={"phrases": ["*i*"], "token_ids": [70]})
        version = version_of([ENTRY, "*a*", "*i*"], [70])
        wait_for(lambda: deployed.blocklist()["version"] == version, pause=0.2)
        assert deployed.client.post("/check", json={"text": "a i u"}).json()["text"] == "[…] […] u"

        deployed.deploy(user_config={"phrases": ["*u*", "* "]})
        assert "user_config, `phrases` entry 2" in wait_for(lambda: deployed.blocklist()["error"], pause=0.2)
        deployed.list_file.write_text("")
        wait_for(lambda: "list.txt" in deployed.blocklist()["error"], pause=0.2)
        reply = deployed.stream({"prompt": PROMPT, "max_tokens": 200, "logit_bias": {70: 100}})
    assert reply["blocklist"]["version"] == replies[-1]["blocklist"]["version"] == version
    assert not rule.is_blocked(reply["text"], ["*a*", "*i*"])
    assert 70 not in reply["choices"][0]["token_ids"]
    assert [replica["pid"] for replica in deployed.cluster.replicas("model")] == replicas

    deployed.list_file.write_text(f"{ENTRY}\n")
    deployed.deploy(user_config=None)
    kept = version_of([ENTRY, "*i*"], [70])
    wait_for(lambda: deployed.blocklist()["version"] == kept, pause=0.2)
    wait_for(lambda: "user_config: the only keys" in deployed.blocklist()["error"], pause=0.2)

    deployed.deploy()
    restored = {"version": version_of([ENTRY]), "phrases": 1, "token_ids": 0, "error": None, "waiting": None}
    restored["warning"] = "user_config: the last change dropped 2 of its 2 entries; check that this was meant"
    wait_for(lambda: deployed.blocklist() == restored, pause=0.2)


def test_a_rolling_update_that_changes_the_fingerprint_fails_no_request(deployed):
    """`match_accents` is in the fingerprint, so old and new replicas refuse each other's messages."""

    def every_replica(state=None):
        deployments = deployed.cluster.application()["deployments"].values()
        replicas = [replica for deployment in deployments for replica in deployment["replicas"]]
        return {replica["replica_id"] for replica in replicas if state in (None, replica["state"])}

    def is_replaced():
        serving.append(every_replica("RUNNING"))
        return len(now := every_replica()) == 3 and not old & now

    # The model is pushed to write `e`, which the phrase blocks only while accents are ignored.
    (letter,) = deployed.client.post("/tokenize", json={"prompt": "e"}).json()["tokens"]
    fields = {"temperature": 0, "logit_bias": {letter: 100}, "blocked_phrases": ["*é*"]}
    old, serving = every_replica(), []
    with deployed.load(2, **fields) as replies:
        before = wait_for(lambda: replies)[0]["text"]
        deployed.deploy(args={"max_tokens": 1000, "match_accents": True}, wait=False)
        wait_for(is_replaced, 240, pause=0.3)
        answered = len(replies)
        wait_for(lambda: len(replies) > answered + 2)
    assert any(ids & old and ids - old for ids in serving), "old and new replicas never served together"
    assert "e" not in before
    assert {reply["text"] for reply in replies} == {before, "e" * 100}
    assert replies[-1]["text"] == "e" * 100
    assert deployed.cluster.info()["limits"]["max_tokens"] == 1000


def test_an_update_to_other_weights_fails_no_request_and_mixes_no_reply(deployed):
    """The new model has the same vocabulary. The update also brings in the policy that the later tests have."""
    folder = deployed.list_file.parent
    weights = shutil.copytree(deployed.args["model"], folder / "other") / "model.safetensors"
    save_file({name: tensor[::-1].copy() for name, tensor in load_file(weights).items()}, weights)
    old = deployed.pid("model")
    with deployed.load(2, temperature=0) as replies:
        before = wait_for(lambda: replies)[0]["text"]
        deployed.deploy(args={"model": str(weights.parent)} | deployed.write_policy(), wait=False)
        wait_for(lambda: {replica["pid"] for replica in deployed.cluster.replicas("model")} - {old}, 240, 0.5)
        deployed.cluster.wait_until_running(model=1, sampler=1, tokenizer=1)
    after = deployed.stream({"prompt": PROMPT, "max_tokens": 100, "ignore_eos": True, "temperature": 0})["text"]
    assert after != before
    assert {reply["text"] for reply in replies} == {before, after}


def test_tenants_a_policy_change_and_the_audit_log(deployed, policy):
    Path(deployed.args["audit_log"]).unlink()
    assert [deployed.three_es(key).json()["text"] for key in (KEY, "north-key")] == ["eee", "-"]
    assert deployed.three_es("south-key").status_code == 401
    lines = [json.loads(line) for line in Path(deployed.args["audit_log"]).read_text().splitlines()]
    assert [(line["tenant"], line["rule"], line["action"]) for line in lines] == [("north", "runs", "redact")]

    keys = [hashlib.sha256(key).hexdigest() for key in (b"north-key", b"south-key")]
    policy.write_text(POLICY.replace(*keys).replace('"-"', '"+"'))
    wait_for(lambda: deployed.three_es("south-key").json().get("text") == "+", pause=0.2)
    assert deployed.three_es("north-key").status_code == 401


def test_broken_files_stop_a_new_deployment_and_not_the_replacement_of_a_replica(deployed, policy):
    def has_refused(name):
        deployments = deployed.cluster.application(may_have_failed=True)["deployments"]
        return name in deployments and "policy.yaml, line 1" in deployments[name]["message"]

    version = deployed.three_es("north-key").json()["blocklist"]["version"]
    args, pids = deployed.args.copy(), [deployed.pid(name) for name in ("tokenizer", "model")]
    policy.write_text("")
    deployed.deploy(args={"max_tokens": 999}, wait=False)
    wait_for(lambda: has_refused("tokenizer") and has_refused("model"), pause=0.3)
    assert deployed.three_es("north-key").json()["text"] == "-"

    deployed.args = args
    deployed.deploy(wait=False)
    wait_for(lambda: deployed.cluster.application(True)["status"] == "RUNNING", pause=0.3)
    assert [deployed.pid(name) for name in ("tokenizer", "model")] == pids
    deployed.list_file.write_text("")
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    deployed.cluster.wait_until_running(model=1, tokenizer=1)
    wait_for(lambda: deployed.client.get("/health").status_code == 200, pause=0.3)
    reply = deployed.three_es("north-key").json()
    assert (reply["text"], reply["blocklist"]["version"]) == ("-", version)
    assert deployed.three_es("south-key").status_code == 401
    wait_for(lambda: all(name in deployed.blocklist()["error"] for name in ("list.txt", "policy.yaml")), pause=0.2)

    policy.write_text(POLICY)
    deployed.list_file.write_text(f"{ENTRY}\n")
    wait_for(lambda: not deployed.blocklist()["error"], pause=0.2)


def test_health_and_requests_get_the_cause_while_no_model_replica_can_start(deployed):
    weights = Path(deployed.args["model"], "model.safetensors")
    hidden = weights.rename(weights.with_name("hidden"))
    try:
        os.kill(deployed.pid("model"), signal.SIGKILL)
        for response in (deployed.three_es(KEY), deployed.client.get("/health")):
            assert response.status_code == 503
            assert re.match("no model replica can start: .* has no model.safet", response.json()["error"]["message"])
    finally:
        hidden.rename(weights)
    wait_for(lambda: deployed.client.get("/health").status_code == 200, pause=0.3)
    assert deployed.three_es(KEY).json()["text"] == "eee"


def test_ten_times_the_capacity_gets_whole_answers_or_429s(deployed):
    deployed.deploy(max_ongoing_requests=4, max_queued_requests=4)
    body = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True, "seed": 1}
    expected = deployed.stream(body)
    with ThreadPoolExecutor(80) as pool:
        sent = [pool.submit(deployed.client.post, "/generate", json=body | {"stream": n % 2 == 0}) for n in range(80)]
        assert httpx.get(f"{deployed.cluster.url}/health", timeout=60).status_code == 200
        responses = [each.result() for each in sent]
    assert {response.status_code for response in responses} == {200, 429}
    for n, response in enumerate(responses):
        if response.status_code == 429:
            assert (response.json()["error"]["code"], response.headers["retry-after"]) == ("queue_full", "1")
        else:
            assert (read_events(response.text)[-1] if n % 2 == 0 else response.json()) == expected
    assert deployed.stream(body) == expected
    wait_for(deployed.is_idle, pause=0.2)


def test_load_adds_a_replica_and_idleness_takes_it_away(deployed):
    deployed.deploy(replicas=(1, 2))
    with deployed.load(8):
        wait_for(lambda: sum(replica["running"] > 0 for replica in deployed.cluster.info()["replicas"]) == 2, pause=0.5)
    with deployed.load(1):
        deployed.cluster.wait_until_running(model=1)


def test_one_request_with_many_rows_adds_a_replica(deployed):
    deployed.deploy(replicas=(1, 2))
    with deployed.load(1, n=16, max_tokens=400):
        wait_for(lambda: len(deployed.cluster.replicas("model", None)) == 2, pause=0.5)


def test_streams_outlive_a_hung_replica(deployed, undisturbed):
    deployed.deploy(health_check_timeout_s=3)
    (replica,) = deployed.cluster.replicas("model")
    assert deployed.streams(lambda: os.kill(replica["pid"], signal.SIGSTOP)) == undisturbed


def test_the_model_scales_to_zero_and_only_a_request_wakes_it(deployed):
    deployed.deploy(replicas=(0, 1))
    for _ in range(10):
        assert deployed.client.get("/health").status_code == 200
        assert deployed.blocklist()["phrases"] == 1
        threading.Event().wait(0.3)
    assert not deployed.cluster.replicas("model", None)
    assert deployed.cluster.info()["replicas"] == []
    assert deployed.stream({"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True})["usage"]["completion_tokens"] == 5


def test_streams_outlive_the_worker_node(deployed, undisturbed):
    deployed.deploy(replicas=(2, 2), max_replicas_per_node=1, max_surge_percent=0)
    assert {replica["node_ip"] for replica in deployed.cluster.replicas("model")} == {HEAD, WORKER}

    def kill_the_worker():
        wait_for(lambda: sum(replica["running"] > 0 for replica in deployed.cluster.info()["replicas"]) == 2)
        deployed.cluster.kill_node(WORKER)

    assert deployed.streams(kill_the_worker) == undisturbed


def test_no_key_prompt_or_entry_reaches_a_log(deployed, undisturbed):
    deployed.client.post("/generate", json={"prompt": PROMPT, "blocked_phrases": [ENTRY, " "]})
    logs = {path: path.read_text(errors="replace") for path in deployed.cluster.folder.glob("ray/*/logs/**/*.*")}
    assert len(logs) > 20
    assert not [
        (path, secret) for path, text in logs.items() for secret in (KEY, PROMPT, ENTRY, "*i*") if secret in text
    ]
