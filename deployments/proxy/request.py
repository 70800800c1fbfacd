"""Takes Bridle's own fields out of a request, and applies the rules on input to the rest."""

from collections.abc import Iterator
from typing import Literal

from decoding.guard.inputs import SYSTEM_ROLES
from decoding.rules.blocklist import LONGEST_PHRASE, Blocklist
from decoding.rules.instructions import protected_in, unquoted
from deployments.proxy.reply import Reply
from deployments.proxy.strings import Json, Slot, object_at, objects_in, slots
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.guarding import Checkers, GuardedRequest
from deployments.tokenizer.http.body import validated
from deployments.tokenizer.http.fields import MOST_ROWS, MOST_STOPS, Blocking
from deployments.tokenizer.http.strict import names_of
from deployments.tokenizer.screening import Screen

Route = Literal["chat/completions", "completions", "responses"]

OWN_PREFIXES = ("blocked_", "private_", "protected_")
"""A misspelt rule field is refused, since most APIs would ignore it."""

JSON_FIELDS = ("json_schema", "guided_json", "structured_outputs")
OTHER_INPUTS = ("suffix", "prediction", "documents")
_MEDIA = {"image_url", "input_audio", "audio_url", "video_url", "source"}


def prepare(route: Route, given: Json, checkers: Checkers, tenant: str | None, request_id: str) -> Reply:
    is_own = {name: name in names_of(Blocking) or name.startswith(OWN_PREFIXES) for name in given}
    own, sent = ({name: value for name, value in given.items() if is_own[name] == side} for side in (True, False))
    if own.pop("blocked_token_ids", None):
        raise bad_field("blocked_token_ids", "a proxy sees text and no tokens; use blocked_phrases")
    _refuse_what_is_no_text(sent)
    fields, chat_key = validated(own, Blocking), "input" if route == "responses" else "messages"
    messages, prompts = objects_in(sent.get(chat_key)), _listed(sent.get("prompt")) if route == "completions" else []
    instructions = list(_instructions(sent, messages))
    protected = protected_in(({"role": "system", "content": each.text} for each in instructions), sent.get("tools"))
    request = GuardedRequest(checkers, fields, tenant, request_id, Blocklist.of(protected=protected))
    for each in instructions if checkers.rules.settings.policy else ():
        each.put(unquoted(each.text))

    if (screen := Screen(checkers.rules, tenant)).applies:
        others = [*OTHER_INPUTS] if route == "completions" else [*OTHER_INPUTS, "prompt"]
        if route == "completions":
            prompts = screen.prompts(prompts)
            sent["prompt"] = prompts if isinstance(sent.get("prompt"), list) else prompts[0]
        elif isinstance(sent.get(chat_key), list) and len(messages) == len(sent[chat_key]):
            _screen_chat(screen, messages, chat_key)
        else:
            others.append(chat_key)
        for slot in (each for each in slots(sent) if each.path[0] in others and not each.has_tokens):
            slot.put(screen.text(slot.text, 0, None, is_new=True))
    n = sent["n"] if isinstance(sent.get("n"), int) and 1 <= sent["n"] <= MOST_ROWS else 1
    for task, message, hit, text in (screened := screen.result).hits:
        place = {"message": message} if message is not None else {}
        request.note(hit, lambda text=text: text, choice=task * n, **place)  # type: ignore[misc]

    begun = [_text_of(each) for each in messages[-1:] if each.get("role") == "assistant"]
    kind = object_at(object_at(sent, "text"), "format").get("type") or object_at(sent, "response_format").get("type")
    return Reply(
        request,
        sent,
        choices=n * max(len(prompts), 1),
        leads=[each[-4 * LONGEST_PHRASE :] if isinstance(each, str) else "" for each in prompts or begun],
        is_json=kind not in (None, "text") or any(sent.get(name) for name in JSON_FIELDS),
        stops=_stops(sent),
        tools=frozenset(each.text for each in slots([sent.get("tools"), sent.get("functions")]) if each.key == "name"),
        refusal=next(iter(screened.stopped.values()), None),
    )


def _refuse_what_is_no_text(sent: Json) -> None:
    for name in ("audio", "modalities"):
        if sent.get(name) not in (None, [], ["text"]):
            raise bad_field(name, "Bridle can guard only text; leave it out")
    if any(tool.get("type") == "image_generation" for tool in objects_in(sent.get("tools"))):
        raise bad_field("tools", "Bridle can guard only text; leave out the tool image_generation")
    if sent.get("background"):
        raise bad_field("background", "Bridle guards only a reply that answers its request; leave it out")


def _listed(prompt: object) -> list[str | list[int]]:
    """Whatever is no text counts as token ids."""
    is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return list(prompt) if is_several else [prompt or ""]  # type: ignore[call-overload,list-item]


def _stops(sent: Json) -> list[str]:
    given = sent.get("stop")
    stops = [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]
    if len(stops) > 4 * MOST_STOPS:  # Each is tried on the end of each text.
        raise bad_field("stop", f"it has more than {4 * MOST_STOPS} strings; send fewer")
    return [each[:LONGEST_PHRASE] for each in stops]


def _instructions(sent: Json, messages: list[Json]) -> Iterator[Slot]:
    if isinstance(sent.get("instructions"), str):
        yield Slot(sent, "instructions", (), lambda whole: whole)
    for message in (each for each in messages if each.get("role") in SYSTEM_ROLES):
        yield from _content(message)


def _content(message: Json) -> list[Slot]:
    found = slots(message)
    return [each for each in found if each.path[0] in ("content", "output") and each.key in (each.path[0], "text")]


def _text_of(message: Json) -> str:
    return "\n".join(each.text for each in _content(message))


def _screen_chat(screen: Screen, messages: list[Json], chat_key: str) -> None:
    """An item of `/responses` that has no role is the assistant's, unless it is a tool's output."""
    roles = [str(each.get("role") or ("tool" if "output" in each else "assistant")) for each in messages]
    first = screen.begin_chat(roles)
    for at, message in ((at, each) for at, each in enumerate(messages) if roles[at] not in SYSTEM_ROLES):
        parts = objects_in(message.get("content")) + objects_in(message.get("output"))
        if any(part.get("type") in ("file", "input_file") for part in parts):
            raise bad_field(f"{chat_key}[{at}]", "the policy has rules on input, which read no file; send its text")
        # The model reads a message's parts as one text, so a match may span them.
        content, text = _content(message), _text_of(message)
        if content and (shown := screen.text(text, 0, at, at >= first)) != text:
            for each in content:
                each.put(shown if each is content[0] else " ")
        done = {(id(each.holder), each.key) for each in content}
        for slot in slots(message):
            is_a_call = slot.key in ("arguments", "input") or (slot.key == "name" and "role" not in slot.holder)
            if (id(slot.holder), slot.key) in done or slot.has_tokens or _MEDIA.intersection(slot.path):
                continue
            if slot.key != "name" or not is_a_call:
                tool = str(slot.holder.get("name", "")) if is_a_call else None
                slot.put(screen.text(slot.text, 0, at, at >= first, tool))
