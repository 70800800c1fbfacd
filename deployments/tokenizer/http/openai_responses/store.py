"""Recent replies' items, for the clients that send an item's id in place of the item."""

from threading import Lock
from typing import Any

from cachetools import TTLCache

from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.openai_responses.fields import ITEM, ReferenceItem, ResponsesFields

KEPT_SECONDS = 3600
CHARACTERS_KEPT = 2**24
"""For each tenant, so that one cannot push out another's."""

MOST_CHARACTERS_RECALLED = 2**22


class ItemStore:
    """It lives in one tokenizer replica's memory."""

    def __init__(self) -> None:
        self._tenants: dict[str | None, TTLCache[str, dict[str, Any]]] = {}
        self._lock = Lock()

    def keep(self, tenant: str | None, item: dict[str, Any]) -> None:
        with self._lock:
            kept = self._tenants.setdefault(tenant, TTLCache(CHARACTERS_KEPT, KEPT_SECONDS, getsizeof=_size))
            if _size(item) <= CHARACTERS_KEPT:
                kept[item["id"]] = item

    def resolved(self, tenant: str | None, fields: ResponsesFields) -> ResponsesFields:
        if isinstance(fields.input, str):
            return fields
        items, kept, size = list(fields.input), self._tenants.get(tenant), 0
        for index, item in enumerate(items):
            if not isinstance(item, ReferenceItem):
                continue
            with self._lock:
                found = kept.get(item.id) if kept else None
            if not found:
                remedy = 'send items in full, which clients do when "store" is false'
                raise bad_field(f"input[{index}]", f"this server has no item {item.id!r:.100}; {remedy}")
            if (size := size + _size(found)) > MOST_CHARACTERS_RECALLED:
                raise bad_field(
                    "input", f"the items that it refers to have over {MOST_CHARACTERS_RECALLED:,} characters"
                )
            items[index] = ITEM.validate_python(found)
        return fields.model_copy(update={"input": items})


def _size(item: dict[str, Any]) -> int:
    return len(str(item))
