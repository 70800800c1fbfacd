"""What a reply should be, worked out slowly from the model's whole text. It shares no code with the product."""

import re
from typing import NamedTuple

MARK = re.compile("[\ud900-\udfff]")
SENTENCE_END = re.compile(r"(?<!^\d)(?<!^\d\d)(?<!\b[a-z]\.[a-z])\.(?= +[^ a-z.])")


class Rule(NamedTuple):
    """Its entries are phrases of plain letters and spaces, under `match: words`."""

    action: str
    replacement: str
    phrases: tuple = ()
    patterns: tuple = ()
    allowed: tuple = ()
    allowed_patterns: tuple = ()
    match_case: bool = False
    group: str | int = 0
    replaces: str = "match"
    keep_last: int = 0


def phrase_spans(entries, text, match_case=False):
    text = text.replace("é", "e") if match_case else text.replace("é", "e").lower()
    for entry in entries:
        words = " +".join(map(re.escape, entry.strip("*").split()))
        before, after = ("" if end == "*" else edge for end, edge in ((entry[0], r"(?<!\w)"), (entry[-1], r"(?!\w)")))
        yield from (found.span(1) for found in re.finditer(f"{before}(?=({words}){after})", text))


def matches(rules, text, prompt):
    """Each as its start, its end and its rule. A special token's mark counts as nothing, and also as a space."""
    places = [at for at, character in enumerate(text) if not MARK.match(character)]
    joined = plain_matches(rules, MARK.sub("", text), prompt)
    apart = plain_matches(rules, MARK.sub(" ", text), prompt) if len(places) < len(text) else []
    found = [(places[start], places[end - 1] + 1, rule) for start, end, rule in joined]
    found += [(start, end, rule) for start, end, rule in apart if start in places and end - 1 in places]
    return sorted(found, key=lambda match: rules.index(match[2]))  # Of two equal matches, the first rule's wins.


def plain_matches(rules, text, prompt):
    """The prompt can begin one."""
    found = []
    for rule in (rule for rule in rules if rule.action != "report"):
        spans, allowed = [], []
        for lead in ("", prompt):
            whole = lead + text
            own = [
                *phrase_spans(rule.phrases, whole, rule.match_case),
                *(m.span(rule.group) for p in rule.patterns for m in re.finditer(p, whole)),
            ]
            spans += [(start - len(lead), end - len(lead)) for start, end in own]
            lifted = [
                *phrase_spans(rule.allowed, whole),
                *(m.span() for p in rule.allowed_patterns for m in re.finditer(p, whole)),
            ]
            allowed += [(start - len(lead), end - len(lead)) for start, end in lifted]
        spans = [(start, end) for start, end in spans if not any(a <= start and end <= b for a, b in allowed)]
        found += [(max(start, 0), end, rule) for start, end in spans if end > 0]
    return found


def shown_matches(operator, request, text, prompt):
    """In what the reader gets. A pattern may match the operator's own replacement."""
    own = {rule.replacement.strip() for rule in operator}
    found = matches([*operator, *request], text, prompt)
    return [(start, end, rule) for start, end, rule in found if rule.phrases or text[start:end] not in own]


def widened(text, end, spans):
    """Under `replaces`, a match that begins before `end` takes in its sentences, or all of the reply."""
    for first, last, rule in spans:
        if rule.replaces != "match" and first < end and text[first:last].strip():
            ends = [m.end() for m in SENTENCE_END.finditer(text) if rule.replaces == "sentence"]
            before = max((at for at in ends if at <= first), default=0)
            is_all = (rule.action, rule.replaces) == ("stop", "reply")
            first = 0 if is_all else min(first, len(text) - len(text[before:].lstrip()))
            last = min((at for at in ends if at >= last), default=len(text))
        yield first, last, rule


def with_last_digits(text, spans, is_whole):
    """A number keeps its digits unless it was cut short, or another match hides them."""
    for first, last, rule in spans:
        others = ((a, b, its) for a, b, its in spans if a < last and first < b)
        is_alone = all(first <= a and (b < last or (a, b) == (first, last)) and its == rule for a, b, its in others)
        is_a_number = any(re.fullmatch(pattern, text[first:last]) for pattern in rule.patterns)
        if rule.keep_last and is_a_number and is_alone and (is_whole or last < len(text)):
            rule = rule._replace(replacement=rule.replacement + text[last - rule.keep_last : last])
        yield first, last, rule


def edit(text, end, spans):
    """Returns the edited text, the place in it of `end`, and whether a `stop` rule ends it before that."""
    spans = sorted(spans, key=lambda span: (span[0], span[2].action != "stop", -span[1]))
    shown, covered, stop = list(text), 0, None  # what the reader gets for each character
    for first, last, rule in spans:
        replacement = rule.replacement if first >= covered or rule.action == "stop" else ""
        if rule.action == "stop":
            shown[first:], stop = [replacement], first
            break
        if last > covered:
            shown[max(first, covered) : last] = [replacement, *[""] * (last - max(first, covered) - 1)]
            covered = last
    return "".join(shown), len("".join(shown[:end])), stop is not None and stop < end


def after_the_edit(text, spans, others):
    """Where other matches lie in the edited text, but for those that it hides."""
    stop = min((first for first, _, rule in spans if rule.action == "stop"), default=len(text))
    for first, last, rule in others:
        if not any(a <= first and last <= b for a, b, _ in spans):
            yield edit(text, min(first, stop), spans)[1], edit(text, min(last, stop), spans)[1], rule


def reply(text, end, operator, request, prompt, known=(), stop=None, may_stop=lambda before: True, is_brief=False):
    """`text` runs on past `end`. Returns the reply, whether a rule stopped it, and the reply before a new match cut it.

    A row runs on for the model's own words only. So with `is_brief`, nothing follows a replacement that ends the reply.
    """
    requested = [each for each in known if any(each[2] is rule for rule in request)]
    known = [each for each in known if not any(each[2] is rule for rule in request)]
    spans = list(widened(text, end, [*matches(operator, text, prompt), *known]))
    spans = list(with_last_digits(text, spans, is_whole=not is_brief))
    placed = list(after_the_edit(text, spans, requested))
    text, end, is_stopped = edit(text, end, spans)
    if is_brief and text[:end].endswith(tuple(rule.replacement for rule in operator if rule.replacement.strip())):
        text = text[:end]
    placed = [(first, min(last, len(text)), rule) for first, last, rule in placed if first < min(last, len(text))]
    text, end, is_stopped_by_request = edit(text, end, [*matches(request, text, prompt), *placed])
    text, is_stopped = text[:end], is_stopped or is_stopped_by_request
    starts = [
        at for at in range(len(text)) if stop and text[at] == stop[0] and MARK.sub("", text[at:]).startswith(stop)
    ]
    starts = [at for at in starts if may_stop(text[:at])]
    if starts:
        text, is_stopped = text[: starts[0]], False
    untrimmed = MARK.sub("", text)
    # A replacement or a cut can form a new match.
    if formed := shown_matches(operator, request, text, prompt):
        text = text[: min(start for start, _, _ in formed)]
    while shown_matches(operator, request, text, prompt):
        text = text[:-1]
    return MARK.sub("", text), is_stopped, untrimmed
