"""Deploys to the test cluster, and sends it load."""

import hashlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.scripted import deltas_of, read_events
from tests.servers import wait_for

KEY, PROMPT, ENTRY = "key-7f3a91", "the private prompt", "confidential entry"
PHRASES = ["*e*", "*a b*", "o*"]
# Choices and beams take a sampler call for each token, so they last as long with fewer.
MODES = [{}, {"temperature": 0}, {"n": 2, "top_p": 0.9, "max_tokens": 110}, {"num_beams": 3, "max_tokens": 110}]
STREAMS = [
    {"prompt": PROMPT, "seed": seed, "max_tokens": 300, "ignore_eos": True, "blocked_phrases": PHRASES, "stop": "zzz"}
    | MODES[seed % 4]
    | {"on_block": "auto" if seed < 4 else "rewind", "match": "words"}
    for seed in range(8)
]
POLICY = f"""format: 1
tenants:
  north: {{key_sha256: {hashlib.sha256(b"north-key").hexdigest()}}}
rules:
  - {{name: runs, patterns: [eee], replacement: "-", tenants: [north]}}
"""


class Deployed:
    def __init__(self, cluster, model, list_file):
        self.cluster, self.list_file = cluster, list_file
        self.args = {"model": str(model), "blocklist": [str(list_file)], "threads": 1, "removal_delay": 2}
        self.answered, self._undisturbed = [], {}
        self.client = httpx.Client(
            base_url=cluster.url, headers=cluster.headers, timeout=200, limits=httpx.Limits(max_connections=None)
        )

    def deploy(self, replicas=(1, 1), args=None, wait=True, **model):
        """With the config's delays cut short."""
        scaling = {"min_replicas": replicas[0], "initial_replicas": None, "max_replicas": replicas[1]}
        scaling |= {"upscale_delay_s": 1, "downscale_delay_s": 3, "look_back_period_s": 2, "metrics_interval_s": 0.5}
        scaling["target_ongoing_requests"] = 3
        quick = {"health_check_period_s": 1, "graceful_shutdown_timeout_s": 3}
        sampler = quick | {"autoscaling_config": {"max_replicas": 1}}
        self.args |= args or {}
        self.cluster.deploy(self.args, model={"autoscaling_config": scaling, **quick, **model}, sampler=sampler)
        if wait:
            self.cluster.wait_until_running(model=replicas[0], sampler=1, tokenizer=1)

    def stream(self, fields, has_begun=lambda: None):
        with self.client.stream("POST", "/generate", json=fields | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            text = ""
            for piece in response.iter_text():
                text += piece
                has_begun()
        *events, reply = read_events(text)
        assert "error" not in reply
        assert all("".join(deltas_of(events, i)) == choice["text"] for i, choice in enumerate(reply["choices"]))
        self.answered.append(reply)
        return reply

    def streams(self, disturb=None):
        """Disturbs them once all have some text, and before any has ended."""
        begun = [threading.Event() for _ in STREAMS]
        with ThreadPoolExecutor(len(STREAMS)) as pool:
            replies = [pool.submit(self.stream, f, event.set) for f, event in zip(STREAMS, begun, strict=True)]
            wait_for(lambda: all(event.is_set() for event in begun) or any(reply.done() for reply in replies))
            if disturb:
                assert not [reply.result() for reply in replies if reply.done()]
                disturb()
            return [reply.result()["choices"] for reply in replies]

    def undisturbed(self):
        """What `streams` gives when nothing goes wrong. It depends on the model, and on how accents are matched."""
        if (key := (self.args["model"], self.args.get("match_accents", False))) not in self._undisturbed:
            self._undisturbed[key] = self.streams()
        return self._undisturbed[key]

    @contextmanager
    def load(self, clients, **fields):
        """Gives the replies as they come. Any failed request fails the test."""
        replies, is_over = [], threading.Event()

        def client():
            while not is_over.is_set():
                replies.append(self.stream({"prompt": PROMPT, "max_tokens": 100, "ignore_eos": True} | fields))
                is_over.wait(0.02)

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client) for _ in range(clients)]
            try:
                yield replies
            finally:
                is_over.set()
            for each in running:
                each.result()

    def resumes(self):
        """Waits for the metrics, which lag, to count every answered request. Needs the first tokenizer replica."""
        (tokenizer,) = self.cluster.replicas("tokenizer")

        def total(name):
            pattern = rf"^ray_bridle_{name}_total\{{.*{tokenizer['replica_id']}.*\}} (.*)$"
            return sum(map(float, re.findall(pattern, self.cluster.metrics(), re.MULTILINE)))

        wait_for(lambda: total("requests") >= len(self.answered), 30, 0.5)
        return total("resumes")

    def write_policy(self):
        """Returns the args that put it in force."""
        policy = self.list_file.with_name("policy.yaml")
        policy.write_text(POLICY)
        return {"policy": str(policy), "audit_log": str(policy.with_name("audit.jsonl"))}

    def three_es(self, key):
        """The model is pushed to write them."""
        (letter,) = self.client.post("/tokenize", json={"prompt": "e"}).json()["tokens"]
        fields = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logit_bias": {letter: 100}}
        return self.client.post("/generate", json=fields, headers={"Authorization": f"Bearer {key}"})

    def pid(self, deployment):
        (replica,) = self.cluster.replicas(deployment)
        return replica["pid"]

    def blocklist(self):
        return self.cluster.info()["blocklist"]

    def is_idle(self):
        return all(r["free_pages"] == r["pages"] and not r["waiting"] for r in self.cluster.info()["replicas"])
