"""The mask against the definition in tests/rule.py."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from decoding.matching.folding import fold
from decoding.matching.phrases import Opening, PhraseSet
from decoding.rules.blocklist import Blocklist, BlocklistError, parse_entry
from decoding.rules.rule import Rule
from decoding.sampling.logprobs import Distribution
from decoding.spec import Options, TaskSpec
from decoding.state import Row
from decoding.steering.choose import choose
from decoding.steering.compiled import CompiledList
from decoding.steering.lexicon import Lexicon
from decoding.steering.steering import Steering
from decoding.steering.tokens import spell
from model.checkpoint import Checkpoint
from model.vocabulary import Vocabulary
from tests import rule
from tests.checkpoints import GPT2, SMOL

CASES = json.loads((Path(__file__).parents[1] / "matching/cases.json").read_text("utf-8"))
BYTES = [bytes([byte]) for byte in range(256)]
ALPHABETS = ["ab ", "aAb -(*", "aé\u0301ßs \u200b", "北京a ", "가각ᆨ ", "काित ", "aΣς😀™\ufffd.", "ﬁfiİı_\n5"]


def mask_of(lexicon, entries, prompt=""):
    compiled = CompiledList(Blocklist.of(entries), lexicon)
    return Steering(lexicon, [(Rule("test", Blocklist.of(entries)), compiled)], prompt)


def masked_after(mask, output):
    text, pending = spell(b"", b"".join(output))
    return {int(token) for ids in mask.finishers(Row(text=text, pending=pending)) for token in ids}


def is_valid(entry):
    try:
        list(rule.match_ends(entry, ""))
    except ValueError:
        with pytest.raises(BlocklistError):
            parse_entry(entry)
        return False
    return True


@pytest.mark.parametrize("case", CASES, ids=lambda case: ascii((case["entry"], case["output"])))
def test_the_examples(case):
    """The output as one token, so that it alone decides."""
    mask = mask_of(Lexicon([case["output"].encode()], ()), [case["entry"]], case.get("prompt", ""))
    assert masked_after(mask, []) == ({0} if case["blocked"] else set())


def test_every_character_folds_as_defined():
    for start in range(0, 0x1_2000, 0x1000):
        text = "".join(chr(code) for code in range(start, start + 0x1000) if not 0xD800 <= code < 0xE000)
        assert fold(text) == rule.fold(text)


@pytest.mark.parametrize("seed", range(160))
def test_the_mask_over_a_whole_vocabulary_is_the_rules(seed):
    rng = random.Random(seed)
    alphabet = ALPHABETS[seed % len(ALPHABETS)]

    def text(most):
        return "".join(rng.choices(alphabet, k=rng.randint(1, most)))

    def piece():
        data = text(4).encode() + rng.choice([b"", b"", b"", b"\xff", b"\xe5"])
        return data[rng.randrange(3) :][: rng.randint(1, 12)] if rng.random() < 0.4 else data

    tokens = [b"", *(bytes([byte]) for byte in sorted(set(alphabet.encode()))), *(piece() for _ in range(40))]
    stars = ["{}", "{}", "{}*", "*{}", "*{}*"]
    entries = list(filter(is_valid, (rng.choice(stars).format(text(4)) for _ in range(rng.randint(1, 5)))))
    prompt = rng.choice(["", text(4)])
    mask, output = mask_of(Lexicon(tokens, ()), entries, prompt), []
    for _ in range(10):
        said = b"".join(output)
        expected = {id_ for id_, token in enumerate(tokens) if rule.is_masked(token, said, entries, prompt)}
        assert masked_after(mask, output) == expected, (entries, prompt, output)
        output.append(rng.choice(tokens))


@pytest.mark.parametrize("seed", range(48))
def test_the_mask_is_the_rules_all_along_a_text_full_of_long_phrases(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(ALPHABETS[seed % len(ALPHABETS)], k=30))

    def parts(whole, longest, count):
        return [whole[rng.randrange(len(whole)) :][: rng.randint(1, longest)] for _ in range(count)]

    stars = ["{}", "{}*", "*{}"][: 2 + seed // 24]  # A list without an open start is searched in its own way.
    entries = list(filter(is_valid, (rng.choice(stars).format(part) for part in parts(text, 12, 12))))
    tokens, prompt, output = parts(text.encode(), 6, 20), text[:3], text[3:].encode()
    mask = mask_of(Lexicon(tokens, ()), entries, prompt)
    for said in (output[:end] for end in rng.sample(range(len(output)), 8)):
        expected = {id_ for id_, token in enumerate(tokens) if rule.is_masked(token, said, entries, prompt)}
        assert masked_after(mask, [said]) == expected, (entries, prompt, said)


@pytest.mark.parametrize(
    ("model", "prompt", "output"),
    [(SMOL, "in New", b""), (SMOL, "", " caf\u00e9 \u5317".encode() + b"\xe4"), (GPT2, "", b" Kilimanj")],
)
def test_the_mask_over_a_real_vocabulary_is_the_rules(model, prompt, output):
    entries = ["new york", "北京", "kilimanjar*", "*ing", "("]
    tokens = Vocabulary(Checkpoint(model)).token_bytes
    expected = {id_ for id_, token in enumerate(tokens) if rule.is_masked(token, output, entries, prompt)}
    assert masked_after(mask_of(Lexicon(tokens, ()), entries, prompt), [output]) == expected
    assert 1000 < len(expected) < 5000


@pytest.mark.parametrize(("match_accents", "expected"), [(False, {0, 1, 2}), (True, {1})])
def test_accents_can_be_made_to_count(match_accents, expected):
    lexicon = Lexicon([word.encode() for word in ("ma", "MÁ", "mà")], (), match_accents)
    assert masked_after(mask_of(lexicon, ["má"]), []) == expected


def test_ids_without_a_token_are_never_chosen():
    spec, mask = TaskSpec(Options(1, temperature=0)), Steering(Lexicon([b"a", None, b"b", None], ()), [])
    _, token, _ = choose(Row(), Distribution(np.array([0, 9, 1, 9], np.float32)), spec, mask)
    assert token.id == 2


def test_endings_that_begin_no_token_are_leapt_over():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    phrases = PhraseSet(parse_entry(entry) for entry in [*(f"aaaa{number}" for number in range(10_000)), "ab"])
    tokens = Counted(["a", "aa", "b", "bc"])
    assert list(phrases.endings(Opening("a", True), tokens)) == [("b", False)]
    assert tokens.reads < 20
