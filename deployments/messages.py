"""What crosses a hop.

The tokenizer sends a model replica one `Job` and gets a stream of `Item`s back. For each step, the model replica sends
a sampler one `Call` and gets an `Outcome` for each task in it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from decoding.arrays import Scores
from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Hit, Rule
from decoding.sampling.shortlist import Shortlist
from decoding.spec import TaskSpec
from decoding.state import Decision, Delta, State
from decoding.steering.alternatives import PromptScore
from deployments.observations import Checked, Observed

HEARTBEAT_SECONDS = 2.0
"""A job that was accepted gets an item at least this often, so that silence means a hung replica."""

LIST_VERSIONS_REMEMBERED = 32


class SourceStamp(NamedTuple):
    """One source of the operator's rules: a list file, the policy file or `user_config`."""

    name: str
    digest: str
    written: float  # on the wall clock


class ListStamp(NamedTuple):
    """A replica's place in the history of the operator's list."""

    digest: str
    since: float  # on the wall clock
    replaced: tuple[str, ...] = ()
    sources: tuple[SourceStamp, ...] = ()

    def followed_by(self, digest: str, now: float, sources: tuple[SourceStamp, ...] = ()) -> "ListStamp":
        return ListStamp(digest, now, (*self.replaced, self.digest)[-LIST_VERSIONS_REMEMBERED:], sources)

    def is_behind(self, other: "ListStamp") -> bool:
        # A new replica has no history, so only its sources can show that the operator has gone back to an old list.
        if self.sources and other.sources and not self._has_an_older_source(other):
            return False
        was_replaced = self.digest in other.replaced
        # Where both have replaced the other's list, or neither has, only the clock can tell.
        is_older = self.since < other.since if was_replaced == (other.digest in self.replaced) else was_replaced
        return is_older and other.digest != self.digest

    def _has_an_older_source(self, other: "ListStamp") -> bool:
        return any(
            ours.name == theirs.name and ours.digest != theirs.digest and ours.written <= theirs.written
            for ours in self.sources
            for theirs in other.sources
        )


class Task(NamedTuple):
    """One prompt of a job. Starting and resuming differ only in the state."""

    prompt: tuple[int, ...]
    spec: TaskSpec
    state: State


class InputHit(NamedTuple):
    task: int
    message: int | None  # its place among a chat's messages
    hit: Hit
    text: str  # of that prompt or message, once the rules have edited it


class Screened(NamedTuple):
    """What the tokenizer's copy of the policy made of a request. It stays in the tokenizer."""

    hits: tuple[InputHit, ...] = ()
    stopped: Mapping[int, str] = {}  # the message for each task that runs no model
    digest: str = ""
    stops_calls: bool = False  # A rule could end the reply in the middle of a tool call.
    protects_system: bool = False
    places: Mapping[str, str] = {}  # of the request's own entries in its fields, for the audit log


@dataclass(frozen=True)
class Job:
    """One HTTP request, as a model replica runs it."""

    tasks: dict[int, Task]  # those not yet finished, by their place in the request
    rules: Policy = Policy()  # noqa: RUF009  # The request's own, which it adds to the operator's.
    tenant: str | None = None
    system: Blocklist = EMPTY_BLOCKLIST  # its system messages as protected text, in case the policy wants that
    stream: bool = False
    scores_prompts: bool = False
    may_shorten: bool = False  # `max_tokens` is a default, which gives way to the KV cache's size
    seen_list: ListStamp | None = None  # on the replica that it ran on before
    echoes: tuple[str, ...] = ()  # each prompt's text, if the reply repeats it
    reply_entries: int = 0  # the most tokens and alternatives that its reply could list
    weights: str | None = None  # the hash of the weights that began its reply, which no others may continue
    is_suspect: bool = False  # it has lost a replica, so it reports every step, to resume close to any next loss
    screened: Screened = Screened()  # noqa: RUF009

    @property
    def rows(self) -> int:
        return sum(task.spec.options.rows for task in self.tasks.values())

    @property
    def cache(self) -> bytes:
        """Names its prefix cache, since a shared one would tell one tenant what another has sent."""
        return (self.tenant or "").encode()

    def shortened(self, most_tokens: int) -> "Job":
        def shorten(task: Task) -> Task:
            options = task.spec.options
            max_tokens = min(options.max_tokens, most_tokens)
            options = replace(
                options, max_tokens=max_tokens, lookahead=min(options.lookahead, most_tokens - max_tokens)
            )
            return task._replace(spec=replace(task.spec, options=options))

        return replace(self, tasks={index: shorten(task) for index, task in self.tasks.items()}, may_shorten=False)


class Accepted(NamedTuple):
    """A stream's first item."""

    most_tokens: int  # that a row has room for, its lookahead included
    stamp: ListStamp
    weights: str = ""


class Update(NamedTuple):
    """New text of one task, and the state from which it would go on."""

    task: int
    deltas: list[Delta]
    state: State
    cached_tokens: int | None  # None until an upstream engine has said
    prompt_scores: list[PromptScore] | None = None  # in the task's first update, if they were asked for

    @property
    def is_last(self) -> bool:
        return not self.state.rows


class Progress(NamedTuple):
    updates: list[Update]
    stamp: ListStamp | None = None  # when the operator's list has changed


# Faults travel as values, since Ray logs a raised one with its traceback.
class Refused(NamedTuple):
    """No replica can run the job as it is, so its client gets a 400."""

    param: str
    message: str
    code: str = "invalid_value"


class Declined(NamedTuple):
    """This replica did not start the job, and another may."""

    message: str
    is_full: bool = False  # it has too many rows already


BUSY = Declined("the model replicas had no place for it", is_full=True)
"""The replica has all the jobs that it takes of this tenant, so the job waits in its tenant's queue."""


class Failed(NamedTuple):
    message: str
    may_resume: bool = False
    code: Literal["failed", "unavailable", "queue_full"] = "failed"


Item = Accepted | Progress | Refused | Declined | Failed


class Step(NamedTuple):
    """The model's output for one position of a task."""

    logits: Sequence[Scores | Shortlist]  # one for each row
    guess: int | None = None  # the token that the model's replica expects, and fed the model for any next step


class TaskSteps(NamedTuple):
    """The sampler decides the steps in order, and stops at the first whose token is not the guessed one."""

    spec: TaskSpec
    state: State
    steps: Sequence[Step] | Observed
    rules: Sequence[Rule] = ()


class Call(NamedTuple):
    tasks: list[TaskSteps]
    operator_digest: str
    # A rule names its list by digest. A list travels only when it is new, or when a `Resend` has asked for it.
    operator_lists: tuple[Blocklist, ...] = ()
    request_lists: tuple[Blocklist, ...] = ()

    @property
    def lists(self) -> tuple[Blocklist, ...]:
        return self.operator_lists + self.request_lists


class Resend(NamedTuple):
    """Asks for this task again, in a call of its own, with whole rows of logits and with these lists."""

    digests: tuple[str, ...] = ()


Outcome = Decision | Checked | Resend | Failed
