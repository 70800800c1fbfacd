"""What a reply should be, worked out slowly from the model's whole text. It shares no code with the product."""

import re
from typing import NamedTuple

MARK = re.compile("[\ud900-\udfff]")


class Rule(NamedTuple):
    """Its entries are phrases of plain letters and spaces, under `match: words`."""

    action: str
    replacement: str
    phrases: tuple = ()
    patterns: tuple = ()
    allowed: tuple = ()


def phrase_spans(entries, text):
    for entry in entries:
        words = " +".join(map(re.escape, entry.strip("*").split()))
        before, after = ("" if end == "*" else edge for end, edge in ((entry[0], r"(?<!\w)"), (entry[-1], r"(?!\w)")))
        yield from (found.span(1) for found in re.finditer(f"{before}(?=({words}){after})", text.replace("é", "e")))


def matches(rules, text, prompt):
    """Each as its start, its end and its rule. A special token's mark counts as nothing, and also as a space."""
    places = [at for at, character in enumerate(text) if not MARK.match(character)]
    joined = plain_matches(rules, MARK.sub("", text), prompt)
    apart = plain_matches(rules, MARK.sub(" ", text), prompt) if len(places) < len(text) else []
    return [(places[start], places[end - 1] + 1, rule) for start, end, rule in joined] + [
        (start, end, rule) for start, end, rule in apart if start in places and end - 1 in places
    ]


def plain_matches(rules, text, prompt):
    """The prompt can begin one."""
    found = []
    for rule in (rule for rule in rules if rule.action != "report"):
        spans, allowed = [], []
        for lead in ("", prompt):
            whole = lead + text
            own = [
                *phrase_spans(rule.phrases, whole),
                *(m.span() for p in rule.patterns for m in re.finditer(p, whole)),
            ]
            spans += [(start - len(lead), end - len(lead)) for start, end in own]
            allowed += [(start - len(lead), end - len(lead)) for start, end in phrase_spans(rule.allowed, whole)]
        spans = [(start, end) for start, end in spans if not any(a <= start and end <= b for a, b in allowed)]
        found += [(max(start, 0), end, rule) for start, end in spans if end > 0]
    return found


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


def reply(text, end, operator, request, prompt, known=(), stop=None, may_stop=lambda before: True, is_brief=False):
    """`text` runs on past `end`. Returns the reply, whether a rule stopped it, and whether a new match cut it.

    A row runs on for the model's own words only. So with `is_brief`, nothing follows a replacement that ends the reply.
    """
    text, end, is_stopped = edit(text, end, [*matches(operator, text, prompt), *known])
    if is_brief and text[:end].endswith(tuple(rule.replacement for rule in operator if rule.replacement.strip())):
        text = text[:end]
    text, end, is_stopped_by_request = edit(text, end, matches(request, text, prompt))
    text, is_stopped = text[:end], is_stopped or is_stopped_by_request
    starts = [
        at for at in range(len(text)) if stop and text[at] == stop[0] and MARK.sub("", text[at:]).startswith(stop)
    ]
    starts = [at for at in starts if may_stop(text[:at])]
    if starts:
        text, is_stopped = text[: starts[0]], False
    # A replacement or a cut can form a new match.
    if formed := matches([*operator, *request], text, prompt):
        text = text[: min(start for start, _, _ in formed)]
    while matches([*operator, *request], text, prompt):
        text = text[:-1]
    return MARK.sub("", text), is_stopped, bool(formed)
