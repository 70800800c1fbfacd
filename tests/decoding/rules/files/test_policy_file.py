from pathlib import Path

import pytest

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.policy_file import read_policy, read_tenants

EXAMPLE = Path(__file__).parents[3] / "released" / "b05a16f" / "policy.yaml"
KEY = "ab" * 32
RULE = "format: 1\nrules:\n  - name: a\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "policy.yaml").write_bytes(text.encode(encoding))
        return read_policy(tmp_path / "policy.yaml")

    return read


def test_the_example_and_its_defaults():
    rules = read_policy(EXAMPLE).rules
    assert [(rule.name, rule.action, rule.replacement) for rule in rules] == [
        ("rivals", "redact", "another company"),
        ("cliches", "rewind", "[redacted]"),
        ("personal data", "redact", "[redacted]"),
        ("instructions", "stop", "I can't share that."),
        ("promises", "report", ""),
    ]
    assert (rules[0].blocklist.match, rules[0].blocklist.allowed) == ("forms", ("acme thread",))
    assert rules[2].blocklist.patterns == (r"ORD-\d{6}",)
    assert read_tenants(EXAMPLE) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_it_reads_the_same_however_it_was_saved(read, encoding):
    text = EXAMPLE.read_text().replace("Acme", "Société Générale")
    assert read("---\r\n" + text.replace("\n", "  \r\n"), encoding).rules == read(text).rules


def test_no_value_is_converted(read):
    assert read(RULE + "    phrases: [no, 007, 1.10, 'null']").rules[0].blocklist.phrases == (
        "no",
        "007",
        "1.10",
        "null",
    )


def test_a_value_from_a_fixed_set_may_be_in_any_letter_case(read):
    text = RULE + "    phrases: [Acme]\n    kinds: [{}, {}]\n    match: {}\n    protect: {}\n    action: {}\n"
    (rule,) = read(text.format("Email", "US_SSN", "WORDS", "System", "Redact")).rules
    assert (rule,) == read(text.format("email", "us_ssn", "words", "system", "redact")).rules
    assert (rule.action, rule.blocklist.match, rule.blocklist.phrases) == ("redact", "words", ("Acme",))


def test_phrases_take_auto_and_forms_by_default_and_may_have_a_replacement(read):
    (rule,) = read(RULE + "    phrases: [Acme]\n    replacement: a rival").rules
    assert (rule.action, rule.blocklist.match, rule.replacement) == ("auto", "forms", "a rival")


def test_a_rule_may_match_its_own_replacement_where_it_allows_that(read):
    (rule,) = read(RULE + "    phrases: [Acme]\n    allow: [not Acme]\n    replacement: not Acme").rules
    assert rule.replacement == "not Acme"


def test_files_are_found_beside_the_policy_each_with_its_own_column(read, tmp_path):
    (tmp_path / "a.csv").write_text("brand,rival\nAcme,Globex\n")
    (tmp_path / "b.txt").write_text("Initech\n")
    (rule,) = read(RULE + "    files: [{path: a.csv, column: 2}, b.txt]").rules
    assert rule.blocklist.phrases[-2:] == ("Globex", "Initech")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("rules: []", 1, "must have `format: 1`"),
        ("format: 2\nrules: []", 1, "must have `format: 1`"),
        ("format: 1\n", 1, "`rules` is missing"),
        ("format: 1\nrules:\n", 2, "a value is missing"),
        ("format: 1\nrules: []\n---\nformat: 1\n", 4, "a second YAML document"),
        ("- secret", 1, "the file must hold keys"),
        (RULE, 3, "nothing to match"),
        (RULE + "    phrase: [secret]", 4, "did you mean `phrases`?"),
        (RULE + "    secret: x", 4, "a key is unknown"),
        (RULE + "    phrases: secret, other", 4, "`phrases` must be a list"),
        (RULE + "    phrases: [secret]\n    phrases: [other]", 5, "a key is repeated"),
        (RULE + "    phrases:\n      - secret: word", 5, "an item of `phrases` must be text"),
        (RULE + "    phrases:\n      - secret\n        other", 5, "runs over several lines"),
        (RULE + "    phrases:\n      - secret #5", 5, "YAML drops the text from # on"),
        (RULE + "    phrases: [secret $1,000 a month]", 4, 'as in ["win $5,000", other]'),
        (RULE + "    phrases: [a]\n    allow: [b, secret 1,5 million]", 5, "cut an entry in two"),
        ("format:\xa01\nrules: []", 1, "no-break"),
        ("format: 1\nrules:\xa0\n  - {name: a, phrases: [secret]}", 2, "no-break"),
        ("format: 1\nrules:\n  - name:\xa0secret", 3, "no-break"),
        ("format: 1\nrules:\n  -\xa0name: secret", 3, "no-break"),
        ("format: 1\nrules:\n  - {name: a, action:\xa0stop}", 3, "no-break"),
        (RULE + "    phrases:\xa0[secret]", 4, "no-break"),
        (RULE + "    phrases\u202f: [secret]", 4, "no-break"),
        (RULE + "    phrases: [secret]\xa0", 4, "no-break"),
        (RULE + "\xa0\xa0\xa0\xa0phrases: [secret]", 4, "no-break"),
        (RULE + "    phrases: [secret]\n    action:\u3000stop", 5, "no-break"),
        (RULE + "    phrases: [*secret]", 4, "put quotes around"),
        (RULE + "    phrases: [“secret”]", 4, "curly quotes"),
        (RULE + "    phrases: [secret, '*']", 4, "holds no phrase"),
        (RULE + "    phrases: [secret]\n    action: block", 5, "`action` should be 'auto', "),
        (RULE + "    phrases: [secret]\n    action: rewind\n    replacement: x", 6, "only for `action: redact`"),
        (RULE + "    phrases: [secret]\n    action: redact\n    replacement: secrets", 6, "matches its own"),
        (RULE + "    phrases: [secret]\n    kinds: [email]", 3, "give it an `action`"),
        (RULE + "    phrases: [secret]\n    tenants: [x]", 5, "not under the file's `tenants`"),
        (RULE + "    phrases: [secret]\n    tenants: []", 5, "`tenants` is empty"),
        (RULE + "    phrases: [secret]\n  - {name: a, phrases: [b]}", 5, "another rule has this name"),
        (RULE.replace(": a", ": request") + "    phrases: [secret]", 3, "another rule has this name"),
        (RULE + "    kinds: [email]\n    allow: [secret.example]", 5, "allows nothing"),
        (RULE + "    kinds: [phone]\n    allow: [800-555-01*]", 5, "allows nothing"),
        (RULE + "    kinds: [email]\n    action: mask", 5, "use `redact`"),
        (RULE + "    phrases: [secret]\n    parts: input", 5, "the form is `parts: [input, content]`"),
        (RULE + "    phrases: [secret]\n    parts: [user]", 5, "the form is `parts: [input, content]`"),
        (RULE + "    phrases: [secret]\n    parts: []", 5, "`parts` is empty"),
        (RULE + "    phrases: [secret]\n    except_tool: [a]", 5, "did you mean `except_tools`?"),
        (RULE + "    phrases: [secret]\n    parts: [content]\n    except_tools: [a]", 6, "needs `arguments`"),
        (RULE + "    phrases: [secret]\n    replaces: line", 5, "the form is `replaces: sentence`"),
        (RULE + "    phrases: [secret]\n    action: rewind\n    replaces: reply", 6, "only for `action: redact`"),
        (RULE + "    phrases: [secret]\n    match_case: maybe", 5, "the form is `match_case: true`"),
        (RULE + "    kinds: [card]\n    match_case: true", 5, "only for phrases"),
        (RULE + "    kinds: [card]\n    keep_last: 5", 5, "the form is `keep_last: 4`"),
        (RULE + "    kinds: [email]\n    keep_last: 4", 5, "a kind of number"),
        (RULE + "    kinds: [card]\n    keep_last: 4\n    replaces: reply", 5, "cannot go with `replaces`"),
        (RULE + "    kinds: [card]\n    group: date", 5, "needs a pattern"),
        (RULE + "    patterns: ['secret (?P<a>b)']\n    group: date", 4, "lacks the rule's `group`"),
        (RULE + "    kinds: [card]\n    allow_patterns: ['(secret']", 5, "not a regular expression"),
        (RULE + "    protect: system\n    parts: [input]", 4, "only for replies"),
        (RULE + "    files: [missing.txt]", 4, "cannot be read"),
        (RULE + "    patterns: ['(secret']", 4, "not a regular expression"),
        (RULE + "    patterns: ['(secret)*']", 4, "matches the empty text"),
        (RULE + "    patterns: ['(?:a|aa)+secret']", 4, "too slow"),
        (RULE + "    patterns: ['(?r)secret']", 4, "searches backwards"),
        (RULE + r"    patterns: ['secret \K\d+']", 4, "a stream cannot use"),
        (RULE + r"    patterns: ['(?<=secret\s*)\d+']", 4, "a stream cannot use"),
        (RULE + r'    patterns: ["\bsecret"]', 4, "single quotes"),
        (RULE + r"    patterns: [secret\d{3,5}]", 4, "quotes"),
        ("format: 1\nrules: []\ntenants:\n  a: {key_sha256: secret}", 4, "64 hex digits"),
        (
            f"format: 1\nrules: []\ntenants:\n  a: {{key_sha256: {KEY}}}\n  b: {{key_sha256: {KEY}}}",
            5,
            "another tenant",
        ),
    ],
)
def test_a_fault_names_its_line_and_quotes_no_entry(read, text, line, cause):
    with pytest.raises(BlocklistError) as refusal:
        read(text)
    assert f"policy.yaml, line {line}: " in str(refusal.value)
    assert cause in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_an_unknown_kind_is_refused_with_the_known_ones_and_is_not_quoted(read):
    with pytest.raises(BlocklistError, match=r"line 4: .*should be 'email', ") as refusal:
        read(RULE + "    kinds: [passport]")
    assert "passport" not in str(refusal.value)


def test_token_ids_cannot_be_redacted(read, tmp_path):
    (tmp_path / "ids.yaml").write_text("token_ids: [5]")
    assert read(RULE + "    files: [ids.yaml]").rules[0].blocklist.token_ids == (5,)
    with pytest.raises(BlocklistError, match="always masked"):
        read(RULE + "    files: [ids.yaml]\n    action: report")
