"""The compiled lists that a sampler keeps."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace
from weakref import WeakValueDictionary

from cachetools import LRUCache

from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist
from decoding.steering.compiled import CompiledList
from decoding.steering.lexicon import Lexicon

REQUEST_LISTS_BYTES = 128 * 2**20
POLICIES_KEPT = 2  # Model replicas do not all switch at the same moment.

Compiled = dict[str, CompiledList]
"""By digest."""


class CompiledLists:
    def __init__(self, lexicon: Lexicon, side_thread: Executor) -> None:
        self._lexicon, self._side_thread = lexicon, side_thread
        # Apart, so that no number of requests' lists can push out the operator's.
        self._policies: LRUCache[str, Compiled] = LRUCache(POLICIES_KEPT)
        self._requests: LRUCache[str, CompiledList] = LRUCache(
            REQUEST_LISTS_BYTES, lambda compiled: min(compiled.approximate_bytes, REQUEST_LISTS_BYTES)
        )
        self._by_entries: WeakValueDictionary[Blocklist, CompiledList] = WeakValueDictionary()
        self._compiling: dict[str, asyncio.Future[CompiledList]] = {}

    def of_policy(self, digest: str) -> Compiled:
        return self._policies.get(digest, {})

    def of_request(self, digest: str) -> CompiledList | None:
        return self._requests.get(digest)

    async def add_to_policy(self, digest: str, lists: Iterable[Blocklist]) -> Compiled:
        """A list that comes as a reference is taken over from an earlier policy, if that has it."""
        earlier = {key: each for kept in self._policies.values() for key, each in kept.items()}
        added = {
            each.digest: earlier.get(each.digest) or await self._compile_operators(each)
            for each in lists
            if each or each.digest in earlier
        }
        if added:
            self._policies[digest] = self.of_policy(digest) | added
        return self.of_policy(digest)

    async def add_requests(self, lists: Iterable[Blocklist]) -> Compiled:
        added = {blocklist.digest: await self._compile(blocklist, self._side_thread) for blocklist in lists}
        self._requests.update(added)
        return added

    async def _compile_operators(self, blocklist: Blocklist) -> CompiledList:
        """If only its allowed phrases have changed, only they are compiled."""
        entries = replace(blocklist, allowed=(), digest="")
        if (twin := self._by_entries.get(entries)) and not blocklist.kinds:
            allowed = await asyncio.to_thread(ListSearch, replace(blocklist, phrases=()), self._lexicon.match_accents)
            compiled = twin.with_allowed_of(allowed)
        else:
            compiled = await self._compile(blocklist, None)
        self._by_entries[entries] = compiled
        return compiled

    async def _compile(self, blocklist: Blocklist, thread: Executor | None) -> CompiledList:
        """On a thread, and once however many calls wait for it."""
        digest = blocklist.digest
        for kept in (self._requests, *self._policies.values()):
            if digest in kept:
                return kept[digest]
        if digest not in self._compiling:
            loop = asyncio.get_running_loop()
            self._compiling[digest] = loop.run_in_executor(thread, CompiledList, blocklist, self._lexicon)
            self._compiling[digest].add_done_callback(lambda _: self._compiling.pop(digest))
        return await asyncio.shield(self._compiling[digest])
