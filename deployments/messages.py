"""What passes between the tokenizer and a model replica: one job out, a stream of items back."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from decoding.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.logprobs import PromptScore
from decoding.request import Request
from decoding.state import Delta, State

HEARTBEAT_SECONDS = 2.0
"""A job that was accepted gets an item at least this often, so that silence means a hung replica."""

LIST_VERSIONS_REMEMBERED = 32


class ListStamp(NamedTuple):
    """A replica's place in the history of the operator's list."""

    digest: str
    since: float  # on the wall clock
    replaced: tuple[str, ...] = ()

    def followed_by(self, digest: str, now: float) -> "ListStamp":
        return ListStamp(digest, now, (*self.replaced, self.digest)[-LIST_VERSIONS_REMEMBERED:])

    def is_behind(self, other: "ListStamp") -> bool:
        was_replaced = self.digest in other.replaced
        # Where both have replaced the other's list, or neither has, only the clock can tell.
        is_older = self.since < other.since if was_replaced == (other.digest in self.replaced) else was_replaced
        return is_older and other.digest != self.digest


class Part(NamedTuple):
    """One prompt of a job. Starting and resuming differ only in the state."""

    prompt: tuple[int, ...]
    request: Request
    state: State


@dataclass(frozen=True)
class Job:
    parts: dict[int, Part]  # those not yet finished, by their place in the request
    blocklist: Blocklist = EMPTY_BLOCKLIST  # the request's own
    stream: bool = False
    scores_prompts: bool = False
    may_shorten: bool = False  # `max_tokens` is a default, which gives way to the KV cache's size
    seen_list: ListStamp | None = None  # on the replica that it ran on before
    reply_entries: int = 0  # the most tokens and alternatives that its reply could list

    def shortened(self, most_tokens: int) -> "Job":
        def shorten(part: Part) -> Part:
            options = replace(part.request.options, max_tokens=min(part.request.options.max_tokens, most_tokens))
            return part._replace(request=replace(part.request, options=options))

        return replace(self, parts={index: shorten(part) for index, part in self.parts.items()}, may_shorten=False)


class Accepted(NamedTuple):
    """A stream's first item."""

    most_tokens: int
    stamp: ListStamp


class Update(NamedTuple):
    """New text of one part, and the state from which it would go on."""

    part: int
    deltas: list[Delta]
    state: State
    cached_tokens: int
    prompt_scores: list[PromptScore] | None = None  # in the part's first update, if they were asked for

    @property
    def is_last(self) -> bool:
        return not self.state.rows


class Progress(NamedTuple):
    updates: list[Update]
    stamp: ListStamp | None = None  # when the operator's list has changed


# Faults travel as values, since Ray logs a raised one with its traceback.
class Refused(NamedTuple):
    """The job is at fault."""

    param: str
    message: str


class Declined(NamedTuple):
    """This replica did not start the job, and another may."""

    message: str


class Failed(NamedTuple):
    message: str
    may_resume: bool = False


Item = Accepted | Progress | Refused | Declined | Failed
