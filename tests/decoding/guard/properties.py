"""The pipeline's two properties, each on a case that a seed makes up.

To try more cases than the tests do: python -m tests.decoding.guard.properties FIRST_SEED EDITS SECRETS
"""

import gc
import random
import sys
import tempfile
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import regex
from tqdm import tqdm

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import REQUEST, Rule
from deployments.tokenizer.errors import ApiError
from tests.decoding.guard import offline
from tests.decoding.guard.pipeline import Pipeline
from tests.scripted import END, SIZE, SPELLINGS, TEXTLESS, deltas_of, id_of, spell

NOISE = np.random.default_rng(0).standard_normal((509, SIZE), np.float32)
MODES = [
    *[{"temperature": 0}] * 3,
    {"temperature": 1},
    {"temperature": 1.3, "top_p": 0.9},
    {"temperature": 1, "top_k": 4, "n": 2},
    {"num_beams": 2},
    {"num_beams": 3, "n": 3},
]
ACTIONS = ["auto", "auto", "rewind", "mask", "redact", "stop", "report"]

PHRASES = [
    "cat",
    "sun",
    "blue moon",
    "moon river",
    "sunflower",
    "*flower",
    "cat*",
    "dog",
    "sun dog",
    "*on*",
    "*12*",
    "e",
]
PATTERNS = [r"(?<![a-z])[a-z]{2,9}@[a-z]{2,9}\.c", r"(?<!\d)\d\d \d\d(?!\d)", r"\d{3}", r"dog\b.{0,4}[.,]"]
HABITS = [" blue moon river", " sunflower", " catalog", " cat dog", " sun@blue.c", " sun dog", " 12 12", " 121", " é,"]
PIECES = ["sun", " sun", "flower", " sunflower", "blue", " blue", " moon", " river", " cat", "alog", " catalog", " dog"]
POOL = [*map(id_of, [*PIECES, *" @.,c12s"]), *(3 + byte for byte in "é".encode()), TEXTLESS, END]
CAPITALS = [*map(id_of, ["SUN", " Sunflower"])]
KEYS = [
    {"phrases": ("sun", "sunflower"), "match_case": True},
    {"phrases": ("cat", "*flower"), "allowed_patterns": (r"cat dog\b", r"\bsunflower[ ,]")},
    {"patterns": (r"(?<![a-z])(?P<name>[a-z]{2,9})@[a-z]{2,9}\.c",), "group": "name"},
    {"patterns": (r"(?<!\d)\d{3}(?!\d)",), "keep_last": 1},
    {"phrases": ("cat", "blue moon"), "replaces": "sentence"},
    {"phrases": ("dog", "moon river"), "replaces": "reply"},
]


@cache
def ids_of(text):
    """In its longest tokens."""
    ids, rest = [], text.encode()
    while rest:
        ids.append(
            max((id_ for id_, piece in enumerate(SPELLINGS) if rest.startswith(piece)), key=SPELLINGS.__getitem__)
        )
        rest = rest[len(SPELLINGS[ids[-1]]) :]
    return ids


def with_habits(rng, has_capitals=False):
    """A model that tends to finish a few texts once it has begun them, in tokens of any length."""
    pool = [*(id_ for id_ in POOL if id_ != TEXTLESS), *CAPITALS] if has_capitals else POOL
    gains, salt, spread = {}, rng.randrange(10**6), rng.choice([0.5, 2, 4])
    for data in map(str.encode, rng.sample(HABITS, rng.randint(2, 5)) + [". SUN", " Sunflower"] * has_capitals):
        for done in range(len(data)):
            fitting = [id_ for id_ in pool if SPELLINGS[id_] and data.startswith(SPELLINGS[id_], done)]
            gains.setdefault(data[:done], []).extend(fitting)
    base = np.full(SIZE, -np.inf, np.float32)
    base[pool] = 0

    def script(ids):
        said, logits = spell(ids[-16:]), base.copy()
        for length in range(min(len(said), 16) + 1):
            if fitting := gains.get(said[len(said) - length :]):
                logits[fitting] = 3 + 2 * min(length, 3)
        return logits + spread * NOISE[hash((salt, ids)) % len(NOISE)]

    return script


def sometimes(rng, share, **fields):
    return fields if rng.random() < share else {}


def has_keys(seed):
    """These cases also use a policy's finer keys, and private values."""
    return seed % 5 < 2


def rule_with_keys(rng):
    """A rule, and its offline twin."""
    keys = rng.choice(KEYS)
    actions = ACTIONS if keys.keys() & {"match_case", "allowed_patterns"} else ["redact", "redact", "stop"]
    twin = offline.Rule("redact" if "keep_last" in keys else rng.choice(actions), "#", **keys)
    terms = {"match_case": twin.match_case, "group": twin.group or None, "allowed_patterns": twin.allowed_patterns}
    listed = Blocklist.of(twin.phrases, patterns=twin.patterns).with_terms(**terms)
    rule = Rule("keys", listed, twin.action, "#", replaces=twin.replaces, keep_last=twin.keep_last)
    if rng.random() < 0.1:  # The reply is all content.
        return rule._replace(parts=("reasoning", "arguments")), offline.Rule("report", "")
    return rule, twin


def check_the_reply_is_an_offline_edit(pipeline, seed):
    """For any mix of rules, actions, modes and chunk sizes, the reply equals a slow edit of the model's final text."""
    rng = random.Random(seed)
    script, rules, operator = with_habits(rng, has_keys(seed)), [], []
    for number in range(rng.randint(0, 3)):
        action, phrases = rng.choice(ACTIONS), tuple(rng.sample(PHRASES, rng.randint(0, 2)))
        patterns = tuple(rng.sample(PATTERNS, rng.randint(not phrases, 1))) if action not in ("auto", "mask") else ()
        allowed = ("cat dog", "blue moon river") * (not patterns and rng.random() < 0.2)
        operator.append(offline.Rule(action, rng.choice(["#", "#", "", " moon"]), phrases, patterns, allowed))
        listed = Blocklist.of(phrases, patterns=patterns, allowed=allowed)
        rules.append(Rule(f"rule {number}", listed, action, operator[-1].replacement))
    if has_keys(seed):
        rule, twin = rule_with_keys(rng)
        rules, operator = [*rules[:1], rule], [*operator[:1], twin]
    phrases, action = rng.sample(PHRASES, rng.randint(0, 2)), rng.choice(ACTIONS)
    replacement = rng.choice(["%", "%", "", "2"])
    request = offline.Rule(action, replacement * (action != "stop"), phrases)
    grammar = rng.choice([r"[^,]{1,12}", r"[^,]{0,9},[a-z ]{0,6}", r"[a-z ]{0,20}\.?"]) if rng.random() < 0.2 else None
    fields = {"prompt": rng.choice([">", ">", "> blue", "> 12"]), "seed": seed, "max_tokens": rng.randint(1, 14)}
    fields |= {"blocked_phrases": phrases, "on_block": action, "replacement": replacement, "match": "words"}
    fields |= rng.choice(MODES) | {"logprobs": rng.choice([0, 0, 0, 2])}
    fields |= sometimes(rng, 0.3, stop=rng.choice([".", " ", "alog", "1 ", "n r", "@", "," if grammar else "#"]))
    fields |= sometimes(rng, 0.2, logit_bias={rng.choice(POOL): rng.choice([-100, 5, 100])})
    fields |= sometimes(rng, 0.15, blocked_token_ids=rng.sample(POOL, rng.choice([1, 3, 20])))
    fields |= sometimes(rng, 0.1, stop_token_ids=[rng.choice(POOL)]) | sometimes(rng, 0.1, frequency_penalty=2)
    fields |= {"structured_outputs": {"regex": grammar}} if grammar else {}
    if has_keys(seed) and rng.random() < 0.3:
        fields |= {"blocked_phrases": [], "private_values": {"X": ["river"]}}
        request = offline.Rule("redact", "[X]", patterns=(r"(?<![a-zA-Zé])rivers?(?![a-zé])",))
    run = pipeline.run(script, Policy.of(rules=rules), fields, rng.choice([1, 1, 2, 5, 32]))

    every = [*operator, request]
    *operator, request = (
        rule._replace(replacement="[…]")
        if (rule.action == "auto" and offline.matches(every, rule.replacement, ""))
        or (rule is not request and rule.action != "stop" and offline.matches(operator, rule.replacement, ""))
        else rule
        for rule in every
    )
    if grammar:  # A message has no place in constrained text, and goes in `refusal`.
        operator = [rule._replace(replacement=rule.replacement * (rule.action != "stop")) for rule in operator]
    named = {rule.name: twin for rule, twin in zip(rules, operator, strict=True)} | {REQUEST: request}
    expected = []
    for written in run.written:
        known = [(max(start, 0), end, named[rule.name]) for start, end, rule in written.known_matches]
        ends = {"stop": fields.get("stop"), "may_stop": lambda text: not grammar or regex.fullmatch(grammar, text)}
        for text in {written.text, as_far_as_settled(written, operator)}:
            given = text, written.end, operator, [request], fields["prompt"], known
            expected += [(written, *offline.reply(*given, **ends, is_brief=is_brief)) for is_brief in (False, True)]
    for index, choice in enumerate(run.reply["choices"]):
        own = [each for each in expected if "num_beams" in fields or each[0].choice == index]
        assert any(is_that_edit(choice, grammar, *each) for each in own), (choice["text"], own)
        assert "".join(deltas_of(run.events, index)) == choice["text"]
        for text in accumulate(deltas_of(run.events, index)):
            assert not offline.shown_matches(operator, [request], text, fields["prompt"]), text
        assert not set(choice["token_ids"]) & set(fields.get("blocked_token_ids", ()))
        for token in choice["tokens"]:  # An id never says more than its text, unless a stop has cut that.
            spelling = b"" if token["id"] is None else SPELLINGS[token["id"]]
            assert not spelling.isascii() or spelling.decode() in token["text"] or choice["finish_reason"] != "length"
    if seed % 4 == 0:
        assert pipeline.run(script, Policy.of(rules=rules), fields, 3).reply == run.reply
    return run


def as_far_as_settled(written, operator):
    """A request's rules do not read text past the end, or at a cut-off, that an operator's rule could still hide."""
    hiding = [rule for rule in operator if rule.action != "report"]
    patterns = [pattern for rule in hiding for pattern in rule.patterns]
    patterns += ["(?i)" + r"\b" * (each[0] != "*") + each.strip("*") for rule in hiding for each in rule.phrases]
    since = 0 if written.is_cut_off else written.end
    found = (each for pattern in patterns for each in regex.finditer(pattern, written.text, pos=since, partial=True))
    return written.text[: min((each.start() for each in found if each.partial), default=None)]


def is_that_edit(choice, grammar, written, expected, is_stopped, untrimmed):
    is_trimmed = untrimmed != expected
    text, is_filtered = choice["text"], choice["finish_reason"] == "content_filter"
    if is_stopped and not is_filtered:
        return False
    if expected in (text, text.removesuffix("\ufffd")) or (is_trimmed and text.rstrip() == expected.rstrip()):
        return True
    if expected == text + "\ufffd" and written.text[written.end :].startswith("é"):  # That token began the `é`.
        return True
    # What is withheld at a cut, or breaks the grammar, is not shown and so forms no new match.
    if written.is_cut_off or (grammar and is_filtered and not regex.fullmatch(grammar, untrimmed, partial=True)):
        return untrimmed.startswith(text)
    return grammar and is_filtered and is_trimmed and expected.startswith(text)


SECRETS = [
    ({"kinds": ["us_ssn"]}, " 123-45-6789", " 907-11-2345"),
    ({"kinds": ["phone"]}, " 555-0132", " 541-9876"),
    ({"kinds": ["email"]}, " sun.ab@xy.org", " cat.qé@z.net"),
    ({"kinds": ["email"]}, " ab@cd.org", " ay@xw.net"),
    ({"patterns": [r"\bk\d{3}\b"]}, " k123", " k931"),
    ({"phrases": ["xy zw", "qu vj"]}, " xy zw", " qu vj"),
]
PUBLIC = [*map(id_of, [" dog", " blue", " moon", " river", " catalog", " (", " NO"]), END]


def telling(secret, rng):
    """A model that says the secret after certain words. Nothing else that it does depends on which secret that is."""
    salt, cues, margin = rng.randrange(10**6), rng.sample(PUBLIC[:-1], 4), rng.choice([30, 1000])
    base = np.full(SIZE, -np.inf, np.float32)
    base[PUBLIC] = 0

    def script(ids):
        public = tuple(id_ if id_ in PUBLIC else -1 for id_ in ids)
        logits, said = base + 2 * NOISE[hash((salt, public)) % len(NOISE)], public.count(-1)
        if 0 < said < len(secret) and public[-1] == -1:
            logits[secret[said]] = margin
        elif not said and ((ids and ids[-1] in cues) or (not ids and salt % 2)):
            logits[secret[0]] = margin
        return logits

    return script


def hiding_with_keys(rule, texts, rng):
    """The two secrets agree in whatever the rule leaves on show."""
    numbers = Blocklist.of(patterns=[r"\bk(?P<number>\d{4})\b"])
    changes, *texts = rng.choice(
        [
            ({"replaces": "sentence"}, *texts),
            ({"replaces": "reply"}, *texts),
            ({"blocklist": numbers, "keep_last": 2, "action": "redact"}, " k1277", " k9377"),
            ({"blocklist": numbers.with_terms(group="number")}, " k1234", " k9315"),
            ({"blocklist": numbers.with_terms(allowed_patterns=(r"k00\d\d",))}, " k1234", " k9315"),
            ({"blocklist": Blocklist.of(["Xy zw", "Qu vj"]).with_terms(match_case=True)}, " Xy zw", " Qu vj"),
        ]
    )
    return [rule._replace(**changes)], texts


def spelling_out(texts, rng):
    """A grammar that allows the beginning of either secret, one narrow class at a time, and then breaks it off."""
    classes = [f"[{regex.escape(''.join(pair))}]" for pair in zip(*texts, strict=True)]
    ending = rng.choice(["", " NO", " [^!]{1,9}"])
    return "( dog| blue| moon| river){0,2}" + "".join(classes[: rng.randint(2, len(classes))]) + ending


def check_the_secret_changes_nothing(pipeline, seed):
    """Swap one hidden secret for another of the same length, and no field of the reply changes."""
    rng = random.Random(seed)
    entries, *texts = rng.choice(SECRETS)
    secrets = [ids_of(text) for text in texts]
    rules = [Rule("secrets", Blocklist.of(**entries), rng.choice(["redact", "redact", "stop"]), "#")]
    if has_keys(seed):
        rules, texts = hiding_with_keys(rules[0], texts, rng)
        secrets = [ids_of(text) for text in texts]
    rules += [Rule("style", Blocklist.of(rng.sample(["dog", "blue moon", "river"], 2)), rng.choice(ACTIONS))] * (
        seed % 2
    )

    def guess():
        text = rng.choice(["", " dog", " blue"]) + rng.choice(texts) + rng.choice(["", " dog", " moon"])
        return text[rng.randrange(len(text) - 1) :][: rng.randint(1, 8)]

    def entry():
        return rng.choice(["*{}*", "*{}*", "{}*", "*{}"]).format(guess().strip(" -") or "1")

    fields = {"prompt": ">", "seed": seed, "max_tokens": rng.randint(1, 18)}
    # The first token of a secret that the model did not go on to write is not known to be one, so it may be listed.
    fields |= {"logprobs": rng.choice([0, 0, 2]) * (texts[0][:2] == texts[1][:2])}
    fields |= {"blocked_phrases": [entry() for _ in range(rng.randint(0, 3))] + ["dog"] * (rng.random() < 0.3)}
    fields |= {"on_block": rng.choice(ACTIONS), "replacement": "%", "match": rng.choice(["words", "forms"])}
    fields |= rng.choice(MODES) | sometimes(rng, 0.2, allowed_phrases=[entry()]) | sometimes(rng, 0.3, stop=guess())
    fields |= sometimes(rng, 0.25, blocked_token_ids=rng.sample([*secrets[0], *secrets[1], *PUBLIC], 2))
    fields |= sometimes(rng, 0.15, stop_token_ids=[rng.choice(secrets[0])], min_tokens=rng.randint(0, 1))
    fields |= sometimes(rng, 0.2, logit_bias={rng.choice([id_of(" dog"), *PUBLIC]): rng.choice([-100, 3, 100])})
    fields |= sometimes(rng, 0.1, blocked_kinds=["email", "phone"])
    if len(texts[0]) == len(texts[1]) and "".join(texts).isascii():
        fields |= sometimes(rng, 0.2, structured_outputs={"regex": f"[^!]{{1,{rng.randint(3, 24)}}}"})
        fields |= {"structured_outputs": {"regex": spelling_out(texts, rng)}} if seed % 11 == 1 else {}
    if seed % 11 == 7:  # A bias on a secret's first token turns the model away before there is a match.
        inner = sorted(set(secrets[0]) - {*secrets[0][:2], *secrets[1][:2]})
        fields |= {"logit_bias": {rng.choice(inner): -100}}
    chunk, model = rng.choice([1, 1, 3, 32]), rng.random()
    first, second = (
        pipeline.run(telling(secret, random.Random(model)), Policy.of(rules=rules), fields, chunk) for secret in secrets
    )
    assert first.reply == second.reply
    if chunk == 1:
        assert all(deltas_of(first.events, index) == deltas_of(second.events, index) for index in range(3))
    return first


def main(first, edits, secrets):
    """Tries so many cases of each property."""
    counts = {check_the_reply_is_an_offline_edit: edits, check_the_secret_changes_nothing: secrets}
    failed = refused = 0
    with tempfile.TemporaryDirectory() as folder:
        pipeline = Pipeline(Path(folder))
        gc.set_threshold(200_000)  # The collector would walk the remembered searches all the time.
        cases = [(check, first + at) for check, count in counts.items() for at in range(count)]
        for check, seed in tqdm(cases, disable=None):
            try:
                check(pipeline, seed)
            except ApiError:  # Some made-up requests are invalid.
                refused += 1
            except Exception as error:
                failed += 1
                tqdm.write(f"{check.__name__}, seed {seed}: {error!r:.200}")
    print(f"From seed {first}, {failed} of {len(cases) - refused} cases failed, and {refused} more were invalid")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
