"""Bridle in a script or a notebook: the server's validation, engine and sampler, with no server and no Ray."""

import asyncio
import atexit
import json
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from tqdm.auto import tqdm

from deployments.audit.changes import ChangeTrail
from deployments.messages import Accepted, Declined, Failed, Job, Progress, Refused
from deployments.model.loading import load_model
from deployments.model.service import JobService
from deployments.policy.operator_policy import OperatorPolicy
from deployments.settings import DEFAULT_MODEL, Settings
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.chat.checker import Checker
from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.body import validate
from deployments.tokenizer.http.fields import GenerateFields
from deployments.tokenizer.http.generate import GenerateWriter, generate_job
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript

QUEUE_SECONDS = 0.05


class LocalModel:
    """Takes the settings of `bridle serve` as keywords. List files and the policy are read once, here."""

    def __init__(self, model: str | Path = DEFAULT_MODEL, *, tenant: str | None = None, **settings: Any) -> None:
        given = Settings(model=str(model), **settings)
        if "request_timeout" in settings:
            raise ValueError("request_timeout is only for a server; leave it out, and interrupt a call to end it")
        checkpoint = given.checkpoint()
        self._translator, self._tenant = Translator(given, checkpoint), tenant
        policy = (
            self._translator.rules.operator or OperatorPolicy(given, self._translator.vocabulary.has_token)
        ).policy
        if not policy.knows(tenant):
            raise ValueError(f"the policy has no tenant {tenant!r}")
        has_gpu = not given.upstream and _has_gpu()
        self._service = load_model(given, checkpoint, self._translator.vocabulary, policy, has_gpu)
        self._auditor = Auditor(given, self._translator.rules)
        ChangeTrail(given.audit_log).note_policy(policy, policy)
        self._room = asyncio.Semaphore(given.max_batch_size)
        # On a thread of its own, since a notebook's thread is already running an event loop.
        self._loop, stopped = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=_run, args=(self._loop, self._service, stopped), name="bridle", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, _stop, self._loop, stopped, self._translator.checker)
        atexit.register(_stop_and_wait, self._stop, self._thread)
        try:
            asyncio.run_coroutine_threadsafe(self._service.start(), self._loop).result()
        except BaseException:
            self.close()
            raise

    def generate(self, **fields: Any) -> dict[str, Any]:
        """Takes the fields of `/generate`, and returns its reply. A mistake in them raises `ValueError`."""
        return self._generate([self._plan(fields)], lambda: None)[0]

    def generate_many(self, requests: Iterable[Mapping[str, Any]], progress: bool = True) -> list[dict[str, Any]]:
        """Runs the requests as one batch, and returns their replies in order. All are checked before any runs."""
        plans = [self._plan(fields, f"request {index}: ") for index, fields in enumerate(requests)]
        with tqdm(total=len(plans), unit="request", disable=not progress) as bar:
            return self._generate(plans, bar.update)

    def close(self) -> None:
        """Ends the model's thread and frees its weights."""
        if self._stop.alive:
            _stop_and_wait(self._stop, self._thread)
            del self._service

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan(self, given: Mapping[str, Any], place: str = "") -> tuple[GenerateFields, Job]:
        if not self._stop.alive:
            raise RuntimeError("this LocalModel is closed")
        if not isinstance(given, Mapping):
            raise ValueError(f'{place}it must be a dict of fields, such as {{"prompt": "Hello"}}')
        try:
            fields = validate(json.dumps(dict(given), default=_as_json).encode(), GenerateFields)
            if fields.stream:
                raise bad_field("stream", "LocalModel returns whole replies; leave it out")
            job = generate_job(self._translator, fields, self._tenant)
            if isinstance(refused := self._service.most_new_tokens(job), Refused):
                raise bad_field(refused.param, refused.message)
            return fields, job
        except ApiError as error:
            raise ValueError(place + error.message) from None

    def _generate(
        self, plans: list[tuple[GenerateFields, Job]], on_reply: Callable[[], object]
    ) -> list[dict[str, Any]]:
        async def one(fields: GenerateFields, job: Job) -> dict[str, Any]:
            async with self._room:
                transcript = await self._follow(job)
            on_reply()
            return dict(GenerateWriter(self._translator, fields, transcript).whole())

        async def every() -> list[dict[str, Any]]:
            tasks = [asyncio.create_task(one(*plan)) for plan in plans]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        if not self._stop.alive:
            raise RuntimeError("this LocalModel is closed")
        running = asyncio.run_coroutine_threadsafe(every(), self._loop)
        try:
            return running.result()
        finally:
            running.cancel()  # After Ctrl-C, the work stops and the model stays usable.

    async def _follow(self, job: Job) -> Transcript:
        transcript = Transcript(job)
        transcript.end_stopped_tasks()
        for each in job.screened.hits:
            self._auditor.note(transcript, each.hit)
        while transcript.job.tasks:
            async with aclosing(self._service.generate(job)) as items:
                async for item in items:
                    match item:
                        case Accepted():
                            transcript.job = job.shortened(item.most_tokens)
                        case Progress():
                            for hit in (hit for _, delta in transcript.record(item.updates) for hit in delta.hits):
                                self._auditor.note(transcript, hit)
                        case Declined(is_full=True):
                            await asyncio.sleep(QUEUE_SECONDS)
                        case Refused() | Declined() | Failed():
                            raise RuntimeError(item.message)
        self._auditor.finish(transcript)
        return transcript


def _has_gpu() -> bool:
    import torch  # Here, so that a mistake in the settings is reported without the wait for it.

    return torch.cuda.is_available()


def _run(loop: asyncio.AbstractEventLoop, service: JobService, stopped: asyncio.Event) -> None:
    async def until_stopped() -> None:
        engine = asyncio.create_task(service.run())
        await stopped.wait()
        engine.cancel()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(until_stopped())


def _stop(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event, checker: Checker) -> None:
    loop.call_soon_threadsafe(stopped.set)
    checker.close()


def _stop_and_wait(stop: Callable[[], object], thread: threading.Thread) -> None:
    """The process aborts if Python exits while the thread is still freeing tensors."""
    stop()
    thread.join()


def _as_json(value: Any) -> object:
    """Takes the sets, arrays, tensors and NumPy numbers that notebooks are full of."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise ApiError(400, f"a field has a value of the type {type(value).__name__}; give text, numbers, lists or dicts")
