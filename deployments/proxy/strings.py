"""Finds the strings in an API's JSON. Any may be the model's, so all are found but those known to be the API's own."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

Json = dict[str, Any]
Path = tuple[object, ...]

# A blocked phrase could turn up by chance in an id or in ciphertext, and a client needs these as they are.
OWN_KEYS = frozenset(
    """id type role object model status index finish_reason native_finish_reason usage format phase system_fingerprint
    service_tier call_id tool_call_id item_id response_id previous_response_id file_id container_id approval_request_id
    signature thought_signature obfuscation provider channel""".split()  # noqa: SIM905
)
_HOLDING_JSON = ("arguments", "args", "parsed", "parsed_arguments", "input", "action", "operation", "env")
_ABOUT_TOKENS = re.compile(r"(?:^|_)(?:tokens?|logprobs?|probs|probabilities)(?:_|$)")
_SEALED_TYPE = re.compile("encrypted|redacted")
_CIPHERTEXT = re.compile(r"[\w+/=:;.-]{32,}", re.ASCII)  # Ollama's `encrypted_content` is the plain thinking.
_NOTE = re.compile(
    r"(?:annotations|citations|reference_ids|(?:filter|search)_results?|stop_reason|matched_stop|error)$"
)


class Slot(NamedTuple):
    """A place that holds a string, an object that the model wrote, or tokens."""

    holder: Any
    key: Any
    path: Path = ()  # the same in each chunk that continues the string
    alone: Callable[[object], Any] = lambda whole: whole  # gives the outermost object with only this place filled
    has_tokens: bool = False

    @property
    def text(self) -> str:
        value = self.holder[self.key]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @property
    def is_a_string_field(self) -> bool:
        return isinstance(self.key, str) and isinstance(self.holder[self.key], str)

    def put(self, text: str) -> None:
        try:
            self.holder[self.key] = text if isinstance(self.holder[self.key], str) else json.loads(text)
        except ValueError:  # A number in it was redacted, or a rule has stopped it.
            self.holder[self.key] = text

    def empty(self) -> None:
        self.holder[self.key] = [] if isinstance(self.holder[self.key], list) else None


def slots(holder: Any, path: Path = (), alone: Callable[[object], Any] = lambda whole: whole) -> Iterator[Slot]:
    is_list = isinstance(holder, list)
    for key, value in enumerate(holder) if is_list else holder.items():
        if not value or (key in OWN_KEYS and (key == "usage" or not isinstance(value, dict | list))):
            continue
        is_sealed = key == "encrypted_content" or (key == "data" and _SEALED_TYPE.search(str(holder.get("type"))))
        if is_sealed and _CIPHERTEXT.fullmatch(str(value)):
            continue
        place = (*path, _label(value, key) if is_list else key)

        def wrapped(inner: object, key: Any = key) -> Any:
            return alone(
                [inner]
                if is_list
                else {name: holder[name] for name in ("index", "type") if name in holder} | {key: inner}
            )

        if not is_list and _are_tokens(place, value):
            yield Slot(holder, key, place, wrapped, has_tokens=True)
        elif isinstance(value, str) or (key in _HOLDING_JSON and isinstance(value, dict)):
            yield Slot(holder, key, place, wrapped)
        elif isinstance(value, dict | list):
            yield from slots(value, place, wrapped)


def _label(item: object, position: int) -> str:
    """What makes an item of a list the same item in the next chunk."""
    labels = (item.get(key) for key in ("index", "id", "type")) if isinstance(item, dict) else ()
    return f"#{next((each for each in labels if each is not None), position)}"


@lru_cache(1024)
def is_a_note(path: Path) -> bool:
    """Whether it lies in a field that APIs add to a reply, and never send in pieces."""
    return any(_NOTE.search(str(step)) for step in path)


def _are_tokens(path: Path, value: object) -> bool:
    key = str(path[-1])
    if isinstance(value, list) and all(isinstance(each, int) for each in value) and not is_a_note(path):
        return True
    is_a_count = isinstance(value, int | float) and not key.endswith(("id", "token"))
    return not is_a_count and _is_about_tokens(key)


@lru_cache(1024)
def _is_about_tokens(key: str) -> bool:
    return bool(_ABOUT_TOKENS.search(key)) and not key.endswith("_details")


def objects_in(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def object_at(holder: Json, key: str) -> Json:
    value = holder.get(key)
    return value if isinstance(value, dict) else {}
