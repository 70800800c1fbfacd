"""A model whose logits follow a script, behind the real engine, relay and routes."""

import asyncio
import json
import pickle
import zlib
from contextlib import aclosing
from functools import cache
from types import SimpleNamespace

import httpx
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.rules.policy import Policy
from deployments.cluster.condition import Condition
from deployments.cluster.fingerprint import seal, unseal
from deployments.model.engine.draft_model import DraftModel
from deployments.model.engine.drafts import Drafter
from deployments.model.engine.grammar_masks import GrammarMasks
from deployments.model.service import ModelService
from deployments.sampler.local import LocalSampler
from deployments.settings import Settings
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.http.app import build_app
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.keys import Keys
from deployments.tokenizer.queues import TenantQueues
from deployments.tokenizer.relay import Relay
from model.checkpoint import Checkpoint
from model.scheduling.batch import PAGE_SIZE
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from model.vocabulary import _byte_level_table

WORDS = [
    *("sun", " sun", "flower", "unfl", "ower", " sunflower", "SUN", "FLOWER", " Sunflower", "sun-"),
    *(" (", "()", "blue", " blue", " moon", " river", " cat", "alog", " catalog", " dog", "END", " END", " NO"),
]
SPELLINGS = [b"", b"", b"", *(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS)]
START, END, TEXTLESS = 0, 1, 2
SIZE = len(SPELLINGS)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<pad>{% endfor %}<s>assistant:>"
MODES = {
    "greedy": {},
    "mask": {"on_block": "mask"},
    "sampling": {"temperature": 1.5, "top_p": 0.9},
    "top-k": {"temperature": 1.5, "top_k": 5},
    "choices": {"temperature": 1, "n": 4},
    "beams": {"num_beams": 4, "n": 2},
}


def id_of(text):
    return SPELLINGS.index(text.encode())


def spell(ids):
    return b"".join(SPELLINGS[id_] for id_ in ids)


def output_of(tokens):
    """Prompts end with ">"."""
    return spell(tokens).partition(b">")[2]


def only(preferences):
    logits = np.full(SIZE, -30, np.float32)
    logits[list(preferences)] = list(preferences.values())
    return logits


def says(text):
    """In its longest tokens, and then ends. Led astray, it says dogs."""
    data = text if isinstance(text, bytes) else text.encode()

    def script(tokens):
        said = output_of(tokens)
        rest = data[len(said) :] if data.startswith(said) else b""
        fitting = {id_: 10 * len(piece) for id_, piece in enumerate(SPELLINGS) if piece and rest.startswith(piece)}
        return only({id_of(" dog"): -10} | fitting | ({END: 10} if said == data else {}))

    return script


def prefers(*texts, by_letter=False):
    """Says the first of these texts that it still can, and then ends. Led astray, it ends at once."""
    wanted = [text.encode() for text in texts]

    def script(tokens):
        said, logits = output_of(tokens), {END: -10}
        for rank, data in reversed(list(enumerate(wanted))):
            rest = data[len(said) :] if data.startswith(said) else None
            fitting = [piece for piece in SPELLINGS if piece and rest and rest.startswith(piece)]
            if rest is not None:
                logits[SPELLINGS.index((min if by_letter else max)(fitting, key=len)) if rest else END] = 90 - 12 * rank
        return only(logits)

    return script


@cache
def insists_on(phrase):
    """Takes whichever token, in any case, gets furthest into the phrase."""
    wanted = phrase.encode()

    def progress(text):
        return 20 if wanted in text else max(n for n in range(len(wanted)) if text.endswith(wanted[:n]))

    @cache
    def after(tail):
        return np.array([8 * progress(tail + piece.lower()) if piece else -30 for piece in SPELLINGS], np.float32)

    return lambda tokens: after(spell(tokens).lower()[-len(wanted) + 1 :] if len(wanted) > 1 else b"")


def rambles(spread=3.0, among=None):
    """Random logits that depend on every token so far, so that any fault in the cache shows."""

    def script(tokens):
        logits = spread * np.random.default_rng(zlib.crc32(repr(tokens).encode())).standard_normal(SIZE, np.float32)
        return logits if among is None else only({id_: logits[id_] for id_ in among})

    return script


class ScriptedRunner:
    """Its cache holds token ids, and the script sees only what the pages give back."""

    description, threads = SimpleNamespace(device="cpu"), 2

    def __init__(self, script):
        self.script, self.cache, self.tokens_computed = script, {}, 0

    def run(self, batch):
        self.cache |= {target: list(self.cache[source]) for source, target in batch.page_copies}
        self.cache |= {page: [None] * PAGE_SIZE for page in batch.fresh_pages}
        for chunk in batch.chunks:
            self.tokens_computed += len(chunk.tokens)
            for at, token in zip(chunk.positions, chunk.tokens, strict=True):
                self.cache[chunk.pages[at // PAGE_SIZE]][at % PAGE_SIZE] = token
        return SimpleNamespace(
            surveys=lambda questions: [None] * len(questions),
            next_logits=np.array(
                [self._logits(c, end + 1) for c in batch.chunks for end in range(c.end - c.wants_next, c.end)],
                np.float32,
            ),
            all_logits=[[self._logits(c, at + 1) for at in c.positions] for c in batch.chunks if c.wants_all],
        )

    def _logits(self, chunk, end):
        return self.script([token for page in chunk.pages for token in self.cache[page]][:end])


def write_vocabulary(folder, template=TEMPLATE, **config):
    name_of = {byte: name for name, byte in _byte_level_table().items()}
    names = ["<s>", "</s>", "<pad>", *("".join(name_of[bytes([b])] for b in piece) for piece in SPELLINGS[3:])]
    tokenizer = Tokenizer(models.BPE({name: id_ for id_, name in enumerate(names)}, []))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"model_type": "gpt2", "vocab_size": SIZE, "n_positions": 256, "n_embd": 8, "n_head": 1, "n_layer": 1}
    (folder / "config.json").write_text(json.dumps(sizes | {"bos_token_id": START, "eos_token_id": END} | config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


class Recorder:
    def __init__(self):
        self.resumes, self.outcomes, self.first_tokens, self.gaps = 0, [], [], []
        self.first_token, self.later_tokens = self.first_tokens.append, self.gaps.append
        self.hits, self.queued = [], []

    def hit(self, hit, tenant):
        self.hits.append(hit)

    def unauthorized(self):
        self.outcomes.append("unauthorized")

    def resumed(self):
        self.resumes += 1

    def ended(self, transcript, outcome):
        self.outcomes.append(outcome)
        self.rewinds = transcript.rewinds


class Stage:
    """The whole server but Ray, on an event loop of its own. With no script, the folder's weights run.

    With `hops`, every message is pickled, as in the default graph. A script runs ahead only if `run_ahead` is given.
    It runs on the event loop, which is much quicker, unless `threaded` is set.
    """

    usual_fields = {}  # noqa: RUF012  # of `generate` and `stream`; its `on_block` is also the operator's

    def __init__(self, folder, script=None, operator=EMPTY_BLOCKLIST, pages=256, api_key=None, hops=False, **settings):
        self.draft_script, self.threaded = settings.pop("draft_script", None), settings.pop("threaded", False)
        settings = ({"run_ahead": 1} if script else {}) | settings
        self.settings = Settings(model=str(folder), served_model_name="scripted", **settings)
        self.translator = Translator(self.settings, Checkpoint(str(folder)))
        self.hops = hops
        self.loop = asyncio.Runner()
        self.run = self.loop.run
        self.route = self._pickled_route if hops else lambda job: self.model.generate(job)
        self.recorder = Recorder()
        self.condition = Condition()
        self.relay = Relay(
            TenantQueues(lambda job: self.route(job), self.settings.max_batch_size, self.recorder.queued.append),
            self.recorder,
            self.settings.request_timeout,
            Auditor(self.settings, self.translator.rules),
            lambda: asyncio.sleep(0, self.condition),
        )
        app = build_app(
            self.translator, self.relay, lambda: asyncio.sleep(0, (None, [])), Keys(api_key, self.settings.policy)
        )
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://stage")
        self.model = self.start_model(script, operator, pages)

    def policy_of(self, blocklist):
        return Policy.of(blocklist, action=self.usual_fields.get("on_block", "auto"))

    def start_model(self, script, operator=EMPTY_BLOCKLIST, pages=256):
        vocabulary = self.translator.vocabulary
        operator = self.policy_of(operator) if isinstance(operator, Blocklist) else operator
        if self.settings.policy:
            operator = self.translator.rules.policy
        if script is None:
            from deployments.model.loading import load_model

            model = load_model(self.settings, Checkpoint(self.settings.model), vocabulary, operator, has_gpu=True)
        else:
            self.runner, self.sampler = ScriptedRunner(script), LocalSampler(vocabulary, self.settings.match_accents)
            self.sample = self._pickled_sample if self.hops else self.sampler
            window = self.translator.context_length if self.translator.slides else None
            scheduler = Scheduler(
                PagePool(pages), self.settings.max_batch_size, 24, window, 64, small_steps_are_quick=True
            )
            grammars, small = GrammarMasks(vocabulary), Scheduler(PagePool(pages), 32, 24, window)
            draft_model = self.draft_script and DraftModel(ScriptedRunner(self.draft_script), small, grammars, 256)
            drafter = Drafter(16 * (self.settings.drafts == "auto"), draft_model)
            model = ModelService(
                self.runner,
                scheduler,
                lambda call: self.sample(call),
                self.sampler.steering,
                operator,
                grammars,
                self.settings.run_ahead,
                drafter,
            )
            if not self.threaded:
                model.engine._on_thread = _on_the_loop
        model.task = self.loop.get_loop().create_task(model.engine.run())
        return model

    async def _pickled_route(self, job):
        async with aclosing(self.model.generate(unseal(pickled(seal(job, "")), ""))) as items:
            async for item in items:
                yield pickled(item)

    async def _pickled_sample(self, call):
        return pickled(await self.sampler(unseal(pickled(seal(call, "")), "")))

    def post(self, path="/generate", **fields):
        return self.run(self.client.post(path, json=fields))

    def generate(self, prompt=">", **fields):
        return self.together([{"prompt": prompt} | fields])[0]

    def together(self, requests, delays=None):
        """Each request is sent after its delay, in turns of the event loop."""
        usual = {"temperature": 0, "seed": 0} | self.usual_fields

        async def one(fields, delay):
            for _ in range(delay):
                await asyncio.sleep(0)
            response = await self.client.post("/generate", json=usual | fields)
            assert response.status_code == 200, response.text
            return response.json()

        async def every():
            return await asyncio.gather(*map(one, requests, delays or [0] * len(requests)))

        return self.run(every())

    def stream(self, path="/generate", **fields):
        defaults = {"temperature": 0, "seed": 0} | ({} if "messages" in fields else {"prompt": ">"})
        response = self.post(path, **defaults | self.usual_fields | fields, stream=True)
        assert response.status_code == 200, response.text
        return read_events(response.text)

    @property
    def is_idle(self):
        scheduler = self.model.scheduler
        return scheduler.pool.free == scheduler.pool.size and not scheduler.running and not scheduler.waiting


async def _on_the_loop(work, *arguments):
    await asyncio.sleep(0)
    return work(*arguments)


def change_list_at(served, step, blocklist):
    sample, calls = served.sample, []

    async def changing(call):
        calls.append(call)
        outcomes = await sample(call)
        if len(calls) == step:
            await served.model.adopt(served.policy_of(blocklist))
        return outcomes

    served.sample = changing


def pickled(message):
    return pickle.loads(pickle.dumps(message))


def read_events(text):
    *frames, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: "), parse_constant=_refuse) for frame in frames if frame[0] != ":"]


def deltas_of(events, index=0):
    return [event["delta"] for event in events if event.get("index") == index]


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")
