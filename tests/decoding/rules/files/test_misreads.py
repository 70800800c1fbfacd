"""Lists that are easy to misread, so that the wrong words are blocked or the right ones are not."""

import json
import unicodedata

import pytest

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.inline import read_inline

CATEGORISED = [
    [("damn", "profanity"), ("heck", "profanity"), ("acme", "rival")],
    [("damn", "profanity"), ("acme", "rival")],
    [("damn", "swear word"), ("acme", "rival")],
    [("damn", "Banned"), ("heck", "Banned")],
    [("damn", "word"), ("go away", "phrase"), ("heck", "word")],
    [("damn", "keyword"), ("acme", "rival"), ("globex", "rival")],
    [("damn", "profanity", "active"), ("acme", "rival", "active")],
    [("damn", "mild", "active"), ("heck", "profanity", "active"), ("acme", "rival", "active")],
    [("damn", "keyword"), ("acme", "brand"), ("ada", "person")],
    [("acme", "keyword"), ("heck", "regex"), ("damn", "exact")],
    [("damn", "word"), ("acme corp", "phrase")],
    [("damn", "swear word", "active"), ("acme", "mild", "disabled")],
    [("420", "drugs"), ("1488", "hate"), ("88", "hate")],
]


def refusal(read, name, content, **options):
    with pytest.raises(BlocklistError) as error:
        read(name, content, **options)
    return str(error.value).partition(", line ")[2]


@pytest.mark.parametrize("rows", CATEGORISED, ids=lambda rows: "-".join(rows[0]))
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json"])
def test_categories_are_never_blocked_in_place_of_their_words(read, rows, name):
    separator = "\t" if name == "a.tsv" else ","
    content = json.dumps(rows) if name == "a.json" else "\n".join(map(separator.join, rows))
    message = refusal(read, name, content)
    assert "--column" in message
    assert rows[0][0] not in message
    listed = read(name, content, column="1")
    assert listed.blocklist.phrases == tuple(row[0] for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", "name,blocked\nacme,yes\nglobex,yes\n", "name"),
        ("a.csv", "name,blocked\nacme,yes\nglobex,yes\n", "1"),
        ("a.csv", "id,banned\nacme,TRUE\nglobex,TRUE\n", "id"),
        ("a.csv", "profanity,acme\nrival,globex\n", "2"),
        ("a.json", '[{"name": "acme", "profanity": "mild"}, {"name": "globex", "profanity": "no"}]', "name"),
        ("a.json", '[{"id": "acme", "blocked": true}, {"id": "globex", "blocked": true}]', "id"),
    ],
)
def test_a_column_of_verdicts_is_not_taken_for_the_phrases(read, name, content, column):
    assert "--column" in refusal(read, name, content)
    assert read(name, content, column=column).blocklist.phrases == ("acme", "globex")


@pytest.mark.parametrize("header", ["Team,Phrase", "Kategorie,Wort", "Category,Profanity", "Type,Banned word"])
def test_a_real_header_may_put_the_phrases_second(read, header):
    assert read("a.csv", f"{header}\nfood,spam\nfood,eggs\n").blocklist.phrases == ("spam", "eggs")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Department,Banned phrase,Reason\nfood,spam,old\n"),
        ("a.yaml", "error: Sorry, I cannot say that\nphrases: [spam]\n"),
        ("a.json", '{"code": "404", "phrases": ["spam"]}'),
        ("a.json", '[{"match": "spam", "tags": ["x"], "severity": 1, "partial_match": "false"}]'),
    ],
)
def test_a_list_that_only_resembles_a_doubtful_one_loads(read, name, content):
    assert read(name, content).blocklist.phrases == ("spam",)


def test_a_row_that_a_column_number_skips_is_warned_of(read):
    listed = read("a.csv", "damn,word\nacme,bridge\n", column="1")
    assert listed.blocklist.phrases == ("acme",)
    assert "line 1: the row is read as a header" in listed.warnings[0]


@pytest.mark.parametrize("name", ["a.json", "a.yaml", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        '{"success": false}',
        '{"ok": false, "error_code": 429}',
        '{"authenticated": false}',
        '{"statusCode": 500}',
        '{"error": true, "code": 7}',
        '{"data": {"found": false}}',
        '{"status": 500, "phrases": []}',
        '{"success": false, "data": ["try again"]}',
        '{"spam": true, "eggs": false}',
        '{"spam": true, "eggs": 3}',
        '{"status": 429, "retry_after": 3, "limit": 60}',
        '{"data": {"errors": ["Not found"]}}',
        '{"errors": ["db down"], "phrases": []}',
        "503 Service Temporarily Unavailable",
        "429: Too Many Requests\nPlease wait and try again.\n",
        "HTTP/1.1 404 Not Found\nServer: nginx\nContent-Length: 0\nConnection: close\n",
        "upstream request timeout",
        "Invalid API key",
        "Found. Redirecting to /login",
        "<Error><Code>AccessDenied</Code></Error>",
        "400: Invalid request",
        "HTTP/1.1 410 Gone",
        "error code: 1020",
        "Rate limit exceeded\n",
        "null",
    ],
)
def test_a_failed_download_is_refused(read, name, content):
    message = refusal(read, name, content)
    assert "download" in message
    assert "spam" not in message


@pytest.mark.parametrize(
    "content", ['{"success": true, "spam": true}', '{"success": 0, "spam": 0.5}', '{"words": ["success", "spam"]}']
)
def test_a_map_of_all_true_or_all_numbers_loads(read, content):
    listed = read("a.json", content)
    assert (listed.blocklist.phrases, listed.warnings) == (("success", "spam"), ())


def test_a_reply_that_reports_success_loads(read):
    assert read("a.json", '{"ok": true, "error": null, "status": 200, "data": ["spam"]}').blocklist.phrases == ("spam",)


@pytest.mark.parametrize("mark", [",", ";", "，", " ,"])
def test_a_comma_that_ends_only_a_few_lines_is_warned_of(read, mark):
    listed = read("a.txt", f"spam\nwell{mark}\neggs\nham{mark}\ntea\n")
    assert listed.blocklist.phrases == ("spam", "well", "eggs", "ham", "tea")
    (warning,) = listed.warnings
    assert "line 2 (also 4): the comma or semicolon at the end is dropped" in warning


@pytest.mark.parametrize("content", ["spam,\neggs", "spam,\neggs,\nham", '"well,"\nspam\neggs', "—\n❤️\n:-)\n-ish\nC++"])
def test_commas_and_punctuation_that_are_plainly_meant_are_not_warned_of(read, content):
    assert read("a.txt", content).warnings == ()


@pytest.mark.parametrize("entry", ["_. _,", "-.-", "_!_", "-a", ".", ","])
def test_an_entry_that_comes_down_to_punctuation_is_warned_of(read, entry):
    warnings = read("a.txt", f"spam\neggs\n{entry}\n").warnings
    assert any("line 3: the entry comes down to" in warning for warning in warnings)


@pytest.mark.parametrize("entry", ['"b" word', '"a" and "b"', '"b"-word', '"a" "b"', 'the "b" word', '12" pizza'])
def test_quotes_inside_a_tsv_cell_are_kept(read, entry):
    for content in [f"id\tword\n1\theron\n2\t{entry}\n", f"word\tid\nheron\t1\n{entry}\t2\n"]:
        listed = read("a.tsv", content)
        assert (listed.blocklist.phrases, listed.warnings) == (("heron", entry), ())


def test_a_tsv_cell_with_an_unclosed_quote_is_refused(read):
    assert "unclosed" in refusal(read, "a.tsv", 'id\tword\n1\t"heron\n2\tkiwi\n')


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("ngram,prob\nblue heron,0.87\nkiwi,0.5\n", None),
        ("ngram,prob\nblue heron,0.87\nkiwi,0.5\n", "1"),
        ("ngram;freq\nblue heron;0,87\nkiwi;0,5\n", None),
        (",bird,logprob,n\n0,blue heron,-1.5,3\n1,kiwi,-2,4\n", None),
    ],
)
def test_a_header_above_scores_is_not_an_entry(read, content, column):
    listed = read("a.csv", content, column=column)
    assert (listed.blocklist.phrases, listed.warnings) == (("blue heron", "kiwi"), ())


def test_an_unknown_header_above_numbers_is_skipped_with_a_warning(read):
    listed = read("a.csv", "bird,zipf\nblue heron,0.87\nkiwi,0.5\n")
    assert listed.blocklist.phrases == ("blue heron", "kiwi")
    assert "line 1: the row is read as a header" in listed.warnings[0]


def test_a_first_row_with_a_missing_score_is_not_skipped_as_a_header(read):
    assert "--column" in refusal(read, "a.csv", "emu,n/a\nblue heron,0.87\nkiwi,0.5\n")


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ('{"config": {"words": [{"text": "kiwi"}]}}', "text"),
        ('{"config": {"words": [{"text": "kiwi"}]}}', "words"),
        ('{"birds": [{"label": "kiwi"}], "version": 2}', "label"),
        ('{"data": {"config": {"birds": [{"text": "kiwi"}]}}}', "text"),
        ('{"data": {"en": ["kiwi"], "fr": ["héron"]}}', "en"),
        ('{"meta": {"text": "about"}, "config": {"words": [{"text": "kiwi"}]}}', "text"),
        ('[{"id": 1, "bird": {"text": "kiwi"}}]', "text"),
    ],
)
def test_column_finds_its_key_at_any_depth(read, content, column):
    listed = read("a.json", content, column=column)
    assert (listed.blocklist.phrases, listed.warnings) == (("kiwi",), ())


@pytest.mark.parametrize("sibling", ['"allowed": [{"text": "emu"}]', '"more": ["emu"]'])
def test_what_column_leaves_out_of_a_nested_list_is_warned_of(read, sibling):
    listed = read("a.json", '{"config": {"birds": [{"text": "kiwi"}], ' + sibling + "}}", column="text")
    assert listed.blocklist.phrases == ("kiwi",)
    assert "not blocked" in listed.warnings[0]


def test_a_key_that_is_nowhere_is_refused_with_that_cause(read):
    assert "has the name given" in refusal(read, "a.json", '{"config": {"words": [{"text": "kiwi"}]}}', column="txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "word,action\nspam,block\npineapple,allow\n"),
        ("a.csv", "word,status\nspam,active\npineapple,Disabled\n"),
        ("a.csv", "word,enabled\nspam,1\npineapple,0\n"),
        ("a.csv", "word,type\nspam,blacklist\npineapple,whitelist\n"),
        ("a.csv", "word,category\nspam,food\npineapple,whitelist\n"),
        ("a.csv", "word,note\nspam,junk\npineapple,Do not block\n"),
        ("a.csv", "\nspam,true\npineapple,false\n"),
        ("a.json", '[\n{"word": "spam", "active": true},\n{"word": "pineapple", "active": false}]'),
        ("a.yaml", "\n- {word: spam, action: deny}\n- {word: pineapple, action: allow}"),
    ],
)
def test_an_entry_marked_as_allowed_is_blocked_with_a_warning(read, name, content):
    listed = read(name, content)
    assert listed.blocklist.phrases == ("spam", "pineapple")
    (warning,) = listed.warnings
    assert "line 3: the entry is marked as allowed" in warning
    assert "pineapple" not in warning


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", "term,replacement\nwhitelist,allowlist\nhandicapped,disabled\n", None),
        ("a.csv", "term,category\nwhitelist,whitelist\nhandicapped,disabled\n", None),
        ("a.csv", "term,text\nwhitelist,whitelist\nhandicapped,disabled\n", "term"),
        ("a.csv", "whitelist,allowlist\nhandicapped,with a disability\n", "1"),
        ("a.yaml", "- {id: whitelist, word: whitelist}\n- {word: handicapped, replacement: disabled}", None),
    ],
)
def test_text_that_only_spells_a_verdict_is_not_warned_of(read, name, content, column):
    listed = read(name, content, column=column)
    assert (listed.blocklist.phrases, listed.warnings) == (("whitelist", "handicapped"), ())


def test_an_entry_named_allow_or_scored_zero_is_not_marked_as_allowed(read):
    assert read("a.csv", "word,score,note\nallow,0,no\nsafe,1,we allow no more\n").warnings == ()


@pytest.mark.parametrize("words", [("ngu", "cặc", "lồn"), ("đéo",), ("salak", "sık", "göt"), ("ŞIK",), ("İT",)])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_vietnamese_or_turkish_list_is_told_of_match_accents(read, words, form):
    words = [unicodedata.normalize(form, word) for word in words]
    (warning,) = read("a.txt", "\n".join(words)).warnings
    assert "--match-accents" in warning
    assert not any(word in warning.partition(", line ")[2] for word in words)
    assert read("a.txt", "\n".join(words), match_accents=True).warnings == ()
    assert "--match-accents" in read_inline({"phrases": words}, False, lambda _: True).warnings[0]


@pytest.mark.parametrize(
    "words",
    [["café", "Nestlé"], ["Müller", "façade", "São Paulo", "piñata"], ["Erdoğan", *(f"w{n}" for n in range(20))]],
)
def test_an_ordinary_list_with_accents_is_not_told_of_match_accents(read, words):
    assert read("a.txt", "\n".join(words)).warnings == ()


@pytest.mark.parametrize("content", ["ngram\tprob\n", "name,brand,category\n"])
def test_a_header_with_no_rows_is_not_a_row_of_entries(read, content):
    assert "header or entries" in refusal(read, "a.csv", content)


def test_a_list_of_scores_with_no_phrases_is_warned_of(read):
    (warning,) = read("a.csv", "prob\n0.5\n0.25\n0.87\n").warnings
    assert "line 2: most entries look like scores" in warning


def test_a_column_number_skips_a_header_above_a_missing_score(read):
    assert read("a.csv", "ngram,prob\nheron,NaN\nkiwi,0.5\n", column="1").blocklist.phrases == ("heron", "kiwi")


def test_a_name_above_numbers_shows_that_a_row_is_the_header(read):
    assert read("a.csv", "Id,Team,Text\n1,ops,spam\n2,legal,eggs\n").blocklist.phrases == ("spam", "eggs")


@pytest.mark.parametrize(
    "entry", ["earn $1,000 a month", "$1,500", "1,000", "USD2,500", "1,5 million", "only €9,99", "2,4-D", "Acme, Inc."]
)
@pytest.mark.parametrize("layout", ["phrases: [spam, {}]", "[spam,\n {}]", "- spam\n- {{phrase: {}}}"])
def test_an_entry_that_a_comma_cuts_in_two_is_refused_until_it_is_quoted(read, entry, layout):
    assert 'as in ["win $5,000", other]' in refusal(read, "a.yaml", layout.format(entry))
    assert read("a.yaml", layout.format(f'"{entry}"')).blocklist.phrases == ("spam", entry)


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        ("phrases: [spam,eggs]\ntoken_ids: [1,234,5]", ("spam", "eggs")),
        ("phrases: [88,420,1488]", ("88", "420", "1488")),
        ("phrases: [route 66, 100 days, web3,4chan]", ("route 66", "100 days", "web3", "4chan")),
        ("phrases: [Inc., Ltd.]", ("Inc.", "Ltd.")),
        ("- [route 66,0.5]\n- [spam,100]", ("route 66", "spam")),
        ("- earn $1,000 a month", ("earn $1,000 a month",)),
    ],
)
def test_a_comma_that_plainly_divides_yaml_entries_is_taken(read, content, phrases):
    assert read("a.yaml", content).blocklist.phrases == phrases


@pytest.mark.parametrize("content", ["\nphrases:\xa0[spam]", "- eggs\n-\xa0spam", "- eggs\n- phrase:\xa0spam"])
def test_a_no_break_space_that_yaml_takes_for_a_letter_is_named(read, content):
    assert refusal(read, "a.yaml", content).startswith("2: YAML does not take a no-break")


def test_a_no_break_space_inside_an_entry_or_a_note_is_kept(read):
    content = 'note: |\n  \xa0to:\xa0do\n# a, b:\xa0c\nphrases:\n- Up:\xa0Two\n- "a, b:\xa0c"\n- 10\xa0km\n'
    assert read("a.yaml", content).blocklist.phrases == ("Up:\xa0Two", "a, b:\xa0c", "10\xa0km")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", "swap: {utilize: use, error: mistake, swap: trade}"),
        ("a.yaml", "extends: substitution\nlevel: error\nswap:\n  utilize: use\n  error: ''\n  swap: trade\n"),
        ("a.json", '{"style": {"swap": {"utilize": "use", "error": "mistake", "swap": "trade"}}}'),
    ],
)
def test_column_takes_the_keys_of_a_map_of_replacements(read, name, content):
    assert "--column" in refusal(read, name, content)
    listed = read(name, content, column="swap")
    assert (listed.blocklist.phrases, listed.warnings) == (("utilize", "error", "swap"), ())


@pytest.mark.parametrize(
    "content", ['{"leverage": "use"}', '{"leverage": "use", "term": "word"}', '{"phrases": {"leverage": "use"}}']
)
def test_a_map_of_replacements_with_no_column_is_refused_with_that_cause(read, content):
    message = refusal(read, "a.json", content)
    assert message.startswith("1: this maps text to text")
    assert "leverage" not in message


@pytest.mark.parametrize(
    "value",
    [
        "{message: Not Found, code: E1}",
        "{error: Not Found, path: /x}",
        "{word: spam, reason: junk}",
        "{spam: block, ham: allow}",
    ],
)
def test_column_does_not_take_the_keys_of_a_reply_a_record_or_switches(read, value):
    assert "unclear what is to be blocked" in refusal(read, "a.yaml", f"data: {value}", column="data")
