"""Takes Bridle's own fields out of a request, and applies the rules on input to the rest."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Literal

from decoding.rules.blocklist import LONGEST_PHRASE, Blocklist
from decoding.rules.instructions import SYSTEM_ROLES, protected_in, unquoted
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
NO_INPUT = frozenset(
    """model instructions tools functions tool_choice function_call response_format text grammar stop logit_bias user
    metadata safety_identifier prompt_cache_key previous_response_id conversation""".split()  # noqa: SIM905
).union(JSON_FIELDS)
"""Rules on input read every other field, since a chat template may put any of them before the model."""

_MEDIA = {"image_url", "input_audio", "audio_url", "video_url", "logprobs"}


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
    if any(rule.protects_system for rule in request.policy.of_tenant(tenant)):
        _refuse_stored_turns(sent, messages)
    for each in instructions if checkers.rules.settings.policy else ():
        each.put(unquoted(each.text))

    if (screen := Screen(checkers.rules, tenant)).applies:
        others = {name: value for name, value in sent.items() if name not in NO_INPUT}
        _refuse_files(others)
        if route == "completions":
            prompts = screen.prompts(prompts)
            sent["prompt"] = prompts if isinstance(others.pop("prompt", None), list) else prompts[0]
        elif isinstance(sent.get(chat_key), list) and len(messages) == len(sent[chat_key]):
            check = checkers.rules.check_input
            _screen_chat(screen, others.pop(chat_key), lambda text: len(check(request.policy, tenant, text).hits))
        for name in others:
            holder, key = (sent[name], "variables") if name == "prompt" and object_at(sent, name) else (sent, name)
            if holder.get(key) and isinstance(holder[key], str | list | dict):
                _screen(screen, Slot(holder, key), None, is_new=True)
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


def _refuse_stored_turns(sent: Json, messages: list[Json]) -> None:
    stored = {name: sent.get(name) for name in ("previous_response_id", "conversation")}
    stored["prompt"] = object_at(sent, "prompt").get("id")
    stored["input"] = any(each.get("type") == "item_reference" or each.keys() == {"id"} for each in messages)
    for name in filter(stored.get, stored):
        raise bad_field(name, "the policy protects system messages, and cannot see stored ones; send the whole chat")


def _refuse_files(fields: Json) -> None:
    unread = list(fields.items())
    while unread:
        name, value = unread.pop()
        if isinstance(value, dict):
            kind, source = value.get("type"), object_at(value, "source").get("type")
            is_a_file = kind == "input_file" or (kind == "file" and "file" in value)
            if is_a_file or (kind == "document" and source in ("base64", "url", "file")):
                raise bad_field(name, "the policy has rules on input, which read no file; send its text")
            value = list(value.values())
        unread += [(name, each) for each in value] if isinstance(value, list) else []


def _listed(prompt: object) -> list[str | list[int]]:
    """Whatever is no text counts as token ids."""
    is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return list(prompt) if is_several else [prompt or ""]  # type: ignore[call-overload,list-item]


def _stops(sent: Json) -> list[str]:
    given = sent.get("stop")
    stops = [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]
    if len(stops) > 4 * MOST_STOPS:  # Each is tried on the end of each text.
        raise bad_field("stop", f"it has more than {4 * MOST_STOPS} strings; send fewer")
    if any(value for name, value in sent.items() if name.startswith("stop_")):
        stops.append("0")  # It stands for the unknown text of `stop_token_ids`, and can go on any number or address.
    return [each[:LONGEST_PHRASE] for each in stops]


def _instructions(sent: Json, messages: list[Json]) -> Iterator[Slot]:
    if isinstance(sent.get("instructions"), str):
        yield Slot(sent, "instructions")
    for message in (each for each in messages if each.get("role") in SYSTEM_ROLES):
        yield from _content(message)


def _content(message: Json) -> list[Slot]:
    found = slots(message)
    return [each for each in found if each.path[0] in ("content", "output") and each.key in (each.path[0], "text")]


def _text_of(message: Json) -> str:
    return "\n".join(each.text for each in _content(message))


def _screen_chat(screen: Screen, messages: list[Json], count_hits: Callable[[str], int]) -> None:
    """An item of `/responses` that has no role is the assistant's, unless it is a tool's output."""
    roles = [str(each.get("role") or ("tool" if "output" in each else "assistant")) for each in messages]
    first = screen.begin_chat(roles)
    for at, message in ((at, each) for at, each in enumerate(messages) if roles[at] not in SYSTEM_ROLES):
        # A tool's result may be any JSON, in which a key such as `id` means nothing special.
        data = [key for key in ("content", "output") if _is_data(message.get(key))]
        for key in data:
            _screen(screen, Slot(message, key), at, at >= first)
        content = [each for each in _content(message) if each.path[0] not in data]
        text = _joined([each.text for each in content], count_hits)
        if content and (shown := screen.text(text, 0, at, at >= first)) != text:
            for each in content:
                each.put(shown if each is content[0] else " ")
        done = {(id(each.holder), each.key) for each in content}
        for slot in slots(message):
            is_a_call = slot.key in ("arguments", "input") or (slot.key == "name" and "role" not in slot.holder)
            is_media = _MEDIA.intersection(slot.path) or ("#image" in slot.path and "source" in slot.path)
            if (id(slot.holder), slot.key) in done or slot.path[0] in data or is_media:
                continue
            if slot.key != "name" or not is_a_call:
                _screen(screen, slot, at, at >= first, str(slot.holder.get("name", "")) if is_a_call else None)


def _screen(screen: Screen, slot: Slot, at: int | None, is_new: bool, tool: str | None = None) -> None:
    """An object is read as JSON, like a call's arguments, so that its keys and numbers count too."""
    tool = tool if isinstance(slot.holder[slot.key], str) else tool or ""
    if (shown := screen.text(text := slot.text, 0, at, is_new, tool)) != text:
        slot.put(shown)


def _is_data(content: object) -> bool:
    is_an_object = isinstance(content, dict) and "image_url" not in content
    return is_an_object or any("type" not in each for each in objects_in(content))


def _joined(parts: list[str], count_hits: Callable[[str], int]) -> str:
    """APIs join a message's parts with a line break or with nothing. Each joint is read the way that finds more."""
    ends = ((left[-LONGEST_PHRASE:], right[:LONGEST_PHRASE]) for left, right in pairwise(parts))
    joints = ["" if count_hits("".join(each)) > count_hits("\n".join(each)) else "\n" for each in ends]
    return "".join(joint + part for joint, part in zip(["", *joints], parts, strict=False))
