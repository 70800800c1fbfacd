"""Runs a request from its fields to its reply with no engine and no HTTP, which is quick enough for property tests."""

import json
from functools import cache, lru_cache
from typing import NamedTuple
from unittest.mock import patch

from decoding import step
from decoding.release import release
from decoding.sampling import finalists
from decoding.sampling.logprobs import Distribution
from decoding.steering.compiled import CompiledList
from decoding.steering.grammar import Grammar, Grammars
from decoding.steering.known import known_matches
from decoding.steering.lexicon import Lexicon
from decoding.steering.steering import Steering
from deployments.messages import Update
from deployments.settings import Settings
from deployments.tokenizer.http.body import validate
from deployments.tokenizer.http.fields import GenerateFields
from deployments.tokenizer.http.generate import GenerateWriter, generate_job
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript
from model.checkpoint import Checkpoint
from tests.scripted import END, SPELLINGS, write_vocabulary

MOST_STEPS = 20_000


class Written(NamedTuple):
    """What the model had written when a choice ended."""

    choice: int
    text: str
    end: int  # The rest only ran on past the ending.
    known_matches: list  # (start, end, rule)
    is_cut_off: bool  # It had no room to settle what it was in the middle of.


class Run(NamedTuple):
    reply: dict
    events: list
    written: list
    steps: int


class Pipeline:
    def __init__(self, folder):
        write_vocabulary(folder)
        self.translator = Translator(Settings(model=str(folder)), Checkpoint(str(folder)))
        self.lexicon, self.grammars = Lexicon(SPELLINGS, [END]), Grammars(SPELLINGS, [END])
        self.compiled = lru_cache(1024)(self._compile)

    def _compile(self, blocklist):
        """Made-up cases search the same few texts again and again."""
        compiled = CompiledList(blocklist, self.lexicon)
        compiled.scan = lru_cache(2**14)(compiled.scan)
        return compiled

    def run(self, script, policy, fields, chunk=1):
        """`script` gives the logits after the generated ids. The guard is fed after every `chunk` steps."""
        fields = validate(json.dumps(fields).encode(), GenerateFields)
        job = generate_job(self.translator, fields)
        transcript, (_, spec, state) = Transcript(job), job.tasks[0]
        writer, events, written = GenerateWriter(self.translator, fields, transcript), [], []
        rules = [(rule, self.compiled(rule.blocklist)) for rule in (*policy.rules_for(None), *job.rules.rules)]
        grammar = Grammar(self.grammars, spec.options.grammar, spec) if spec.options.grammar else None

        sent_cuts = {}

        def recording(row, *arguments, is_last=False):
            result = release(row, *arguments, is_last)
            if result[1].finish_reason:
                written.append(_written(row, *arguments, is_last, sent_cuts.get(row.choice, [])))
            else:  # A row forgets these once their text is sent.
                cuts = _cuts(row, row.text[: row.committed_length])
                sent_cuts.setdefault(row.choice, []).extend(cut for cut in cuts if cut[0] < result[0].sent_length)
            return result

        contexts, steps, model = [()], 0, cache(lambda ids: Distribution(script(ids)))
        steering = Steering(self.lexicon, rules, spec.lead, grammar, spec.prompt_words, spec.options.syntax)
        with patch.object(step, "release", recording), patch.object(finalists, "release", recording):
            while state.rows:
                decision = step.step(list(map(model, contexts)), spec, state, steering, "rules")
                if (steps := steps + 1) % chunk == 0:
                    decision = step.send(decision, spec.options, steering)
                state, deltas, moves = decision
                contexts = [(*contexts[parent][:kept], *[new] * (new is not None)) for parent, kept, new in moves]
                assert contexts == [row.ids for row in state.rows]
                assert all(len(ids) < spec.options.longest for ids in contexts)
                assert steps < MOST_STEPS
                for index, delta in transcript.record([Update(0, deltas, state, 0)]):
                    events += writer.events(index, delta)
        return Run(writer.whole(), events, written, steps)


def _cuts(row, text):
    return [(span.start, span.end, rule) for span, rule in known_matches(row, text, row.sent_length)]


def _written(row, options, steering, is_last, sent_cuts):
    text = row.text if is_last else row.text[: row.committed_length]
    cuts = sent_cuts + _cuts(row, text)
    if not is_last:
        return Written(row.choice, text, len(text), cuts, False)
    has_no_room = len(row.ids) >= options.longest or row.ending.reason == "content_filter"
    return Written(row.choice, text, row.ending.characters, cuts, has_no_room and not row.is_complete)
