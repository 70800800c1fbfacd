"""One `--upstream`: which engine it is, whether it has the model's vocabulary, and whether it answers now."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from deployments.cluster.status import UpstreamStatus
from deployments.settings import Settings
from deployments.upstream.connection import Connection
from deployments.upstream.llama_server import LlamaServer
from deployments.upstream.protocol import Adapter, Description, EngineError, MisfitError
from deployments.upstream.spellings import Spellings
from deployments.upstream.vllm import Vllm
from model.errors import ModelError

logger = logging.getLogger("ray.serve")

KEY_VARIABLE = "BRIDLE_UPSTREAM_API_KEY"
POLL_SECONDS = 2.0
ANSWER_SECONDS, PREPARE_SECONDS = 10.0, 120.0
MODELS = "/v1/models"
NOT_ASKED = "has not answered yet"

Card = Mapping[str, Any]


class Server:
    def __init__(self, url: str, settings: Settings, spellings: Spellings, on_change: Callable[[], object]) -> None:
        self.connection, self.vocab_size = Connection(url, _key()), spellings.size
        self.adapter: Adapter | None = None  # None while it cannot be used
        self.description: Description | None = None  # the last that it gave
        self.error: str | None = f"the engine at {url} {NOT_ASKED}"
        self.is_misfit = False  # It answers, and will be of no use until the operator changes something.
        self.requests = self.tokens = 0
        self._settings, self._spellings, self._on_change = settings, spellings, on_change
        self._checking, self._checked_at, self.may_have_restarted = asyncio.Lock(), -math.inf, False
        self._later_checks: set[asyncio.Task[bool]] = set()

    @property
    def capacity(self) -> int:
        """In rows. An engine would queue any more without limit, and with no regard for tenants."""
        most = self._settings.max_batch_size
        return min(most, (self.description and self.description.slots) or most)

    @property
    def status(self) -> UpstreamStatus:
        described = self.description
        return UpstreamStatus(
            url=self.connection.url,
            error=self.error,
            engine=self.adapter.name if self.adapter else None,
            model=described.model if described else None,
            context_length=described.context_length if described else None,
            requests=self.requests,
            tokens=self.tokens,
        )

    async def watch(self) -> None:
        while True:
            tokens = self.tokens
            await asyncio.sleep(POLL_SECONDS)
            if tokens == self.tokens or not self.adapter:  # While tokens come, it is plainly there.
                await self.check(time.monotonic(), with_sample=False)

    def check_after(self, error: EngineError) -> None:
        """No one waits for it, since a hung engine takes minutes to fail a check, and another may be free."""
        self.may_have_restarted |= error.status is None
        self._later_checks.add(task := asyncio.create_task(self.check(time.monotonic())))
        task.add_done_callback(self._later_checks.discard)

    async def check(self, since: float, with_sample: bool = True) -> bool:
        """Whether it can be used, going by a check that began at `since` or later.

        An engine can restart between two polls, so each request has a few of its tokens compared first. All are
        compared whenever it has been away or describes itself anew.
        """
        async with self._checking:
            if self._checked_at < since:
                began, before = time.monotonic(), self.error
                await self._check(with_sample)
                self._checked_at = began if with_sample else self._checked_at
                if self.error != before:
                    self._log(before)
                    self._on_change()
        return self.adapter is not None

    async def _check(self, with_sample: bool) -> None:
        url, self.is_misfit = self.connection.url, False
        try:
            with self.connection.reading():
                adapter = await self._checked_patiently(with_sample)
            self.adapter, self.error = adapter, None
            return
        except TimeoutError:
            self.error = f"the engine at {url} does not answer"
        except MisfitError as error:
            self.error, self.is_misfit = str(error), True
        except EngineError as error:
            self.is_misfit = error.status is not None and error.status < 500 and error.status not in (408, 429)
            self.error = str(error)
            if error.status in (401, 403):
                self.error = f"the engine at {url} wants {'another' if _key() else 'a'} key; set {KEY_VARIABLE}"
            elif error.is_a_refusal:
                self.error += f": {error.detail}"
            elif self.is_misfit:
                self.error += "; give the address of llama-server or vLLM itself"
        self.adapter = None

    async def _checked_patiently(self, with_sample: bool) -> Adapter:
        """On a busy machine a sound engine can miss one check, and giving it up would fail every queued request."""
        try:
            return await self._checked_adapter(with_sample)
        except (TimeoutError, EngineError) as error:
            if not self.adapter or (isinstance(error, EngineError) and error.status is not None):
                raise
        self.may_have_restarted = True
        return await self._checked_adapter(with_sample)

    async def _checked_adapter(self, with_sample: bool) -> Adapter:
        async with asyncio.timeout(ANSWER_SECONDS):
            adapter = self._adapter_for((await self.connection.ask(MODELS))["data"])
            description = await adapter.describe()
            if self.adapter and description == self.description and not self.may_have_restarted:
                if with_sample:
                    await self._compare(adapter, is_thorough=False)
                return self.adapter
        size = description.vocab_size
        if size is not None and not self._spellings.needed_size <= size <= self.vocab_size:
            raise self._other_vocabulary(f"it has {size} tokens, and the model has {self.vocab_size}")
        async with asyncio.timeout(PREPARE_SECONDS):
            await self._compare(adapter, is_thorough=True)
            await adapter.prepare()
        self.description, self.may_have_restarted = description, False
        return adapter

    def _adapter_for(self, cards: list[Card]) -> Adapter:
        if not any(card.get("owned_by") in ("llamacpp", "vllm") for card in cards):
            raise MisfitError(
                f"the server at {self.connection.url} is neither llama-server nor vLLM, going by {MODELS}"
            )
        if (card := self._choose(cards))["owned_by"] == "llamacpp":
            return LlamaServer(self.connection, card, self._spellings)
        base = next((each for each in cards if each["id"] == card.get("parent")), card)  # of a LoRA adapter
        return Vllm(self.connection, {**card, "max_model_len": base["max_model_len"]}, self._spellings.letter)

    def _choose(self, cards: list[Card]) -> Card:
        wanted = self._settings.upstream_model
        names = [wanted] if wanted else [self._settings.name, self._settings.model]
        named = [card for card in cards for name in names if name in (card["id"], *(card.get("aliases") or ()))]
        are_one_model = len({card.get("root") or card["id"] for card in cards}) == 1
        if named or (are_one_model and not wanted):
            return (named or cards)[0]
        problem = f"has no model {wanted!r}" if wanted else "has several models"
        listed = ", ".join(str(card["id"]) for card in cards)
        raise MisfitError(f"the engine at {self.connection.url} {problem}; give --upstream-model one of: {listed:.300}")

    async def _compare(self, adapter: Adapter, is_thorough: bool) -> None:
        if difference := await self._spellings.difference(adapter.detokenize, is_thorough):
            raise self._other_vocabulary(difference)

    def _other_vocabulary(self, difference: str) -> MisfitError:
        return MisfitError(
            f"the engine at {self.connection.url} has another vocabulary than {self._settings.name}: {difference}; "
            "name the model that it runs as MODEL"
        )

    def _log(self, error_before: str | None) -> None:
        if self.error:
            logger.warning("No requests are sent, since %s", self.error)
        elif not str(error_before).endswith(NOT_ASKED):
            logger.info("The engine at %s is in use", self.connection.url)


def _key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{KEY_VARIABLE} holds a character that an HTTP header cannot carry")
    return key or None
