"""Drafts a task's next tokens, which one pass of the model then verifies. It changes the speed and never the text."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.model.engine.draft_model import DraftModel, Wanted
from deployments.model.engine.tasks import RunningTask

MATCHED_TOKENS = 3
"""A copy begins where this many of the last tokens stood earlier in the same task."""

PROBE_EVERY = 32  # rounds, since an estimate that is never tried again could stay wrong for ever
MEMORY = 0.97


@dataclass
class Source:
    """One way of drafting, with a running count of how its tokens fared."""

    right: float = 3.0
    wrong: float = 1.0
    seconds_per_token: float = 0.0
    rounds: int = 0

    def expected_tokens(self, drafted: int) -> float:
        return sum((self.right / (self.right + self.wrong)) ** count for count in range(drafted + 1))

    def record(self, drafted: int, accepted: int) -> None:
        self.right, self.wrong = MEMORY * self.right + accepted, MEMORY * self.wrong + (accepted < drafted)


class Drafter:
    def __init__(self, most_tokens: int, model: DraftModel | None = None) -> None:
        """`most_tokens` is the largest step, drafts included, that is worth trying on this device."""
        self.model = model
        self._most_tokens = most_tokens
        self._copies, self._guesses = Source(), Source()
        self._step_seconds: dict[int, float] = {}  # by the number of tokens in a step without prefill
        self._sources: dict[RunningTask, Source] = {}

    def copy(self, tasks: Sequence[RunningTask], rows: int) -> dict[RunningTask, Wanted]:
        """Drafts from each task's own text, and returns what the draft model should add for the other tasks."""
        self._sources = {}
        for running in tasks:
            running.scheduled.draft = []
        tasks = [running for running in tasks if running.room > 1] if 2 * rows <= self._most_tokens else []
        copies = {each: _continuation(each.scheduled.rows[0].tokens, self._most_tokens) for each in tasks}
        copies = {running: copied for running, copied in copies.items() if copied}
        if self.model and self._copies.expected_tokens(1) < self._guesses.expected_tokens(1):
            copies = copies if self._is_probing(self._copies) else {}
        length = self._best_length(self._copies, rows, len(copies))
        for running, copied in copies.items():
            self._set(running, copied[:length], self._copies)
        others = [running for running in tasks if running not in self._sources] if self.model else []
        length = self._best_length(self._guesses, rows, len(others))
        return {running: Wanted.of(running, min(length, running.room - 1)) for running in others if length}

    def ask_model(self, wanted: dict[RunningTask, Wanted]) -> dict[RunningTask, list[int]]:
        """It runs the draft model, so call it on the step's thread."""
        assert self.model
        began, drafts = time.monotonic(), self.model.draft(wanted)
        if all(len(drafts[running]) == each.length for running, each in wanted.items()):
            seconds = (time.monotonic() - began) / max(each.length for each in wanted.values())
            self._guesses.seconds_per_token = _updated(self._guesses.seconds_per_token, seconds)
        return drafts

    def adopt(self, wanted: dict[RunningTask, Wanted], drafts: dict[RunningTask, list[int]]) -> None:
        """Leaves out a task that a decision has sent back meanwhile."""
        for running, draft in drafts.items():
            if running.is_fed and running.scheduled.rows[0].tokens == wanted[running].tokens:
                self._set(running, draft, self._guesses)

    def record_step(self, tokens: int, seconds: float) -> None:
        self._step_seconds[tokens] = _updated(self._step_seconds.get(tokens, 0), seconds)

    def record_draft(self, running: RunningTask, drafted: int, accepted: int) -> None:
        if drafted and running in self._sources:
            self._sources[running].record(drafted, accepted)

    def _set(self, running: RunningTask, draft: list[int], source: Source) -> None:
        if draft and running.room > 1:
            running.scheduled.draft, self._sources[running] = draft[: running.room - 1], source

    def _best_length(self, source: Source, rows: int, drafting: int) -> int:
        """The length that gives the most tokens a second. A size of step that was never timed is taken to be cheap."""
        if not drafting or rows not in self._step_seconds:
            return 0

        def speed(length: int) -> float:
            timed = max(tokens for tokens in self._step_seconds if tokens <= rows + drafting * length)
            seconds = self._step_seconds[timed] + length * source.seconds_per_token
            return (rows + drafting * (source.expected_tokens(length) - 1)) / max(seconds, 1e-9)

        lengths = range((self._most_tokens - rows) // drafting + 1)
        return min(max(lengths, key=speed) + self._is_probing(source), lengths[-1])

    def _is_probing(self, source: Source) -> bool:
        source.rounds += 1
        return source.rounds % PROBE_EVERY == 0


def _continuation(tokens: list[int], count: int) -> list[int]:
    """What followed the last few tokens when they last stood in the text, for the longest match that there is."""
    packed = array("I", tokens)
    text, size = packed.tobytes(), packed.itemsize
    for matched in (3 * MATCHED_TOKENS, MATCHED_TOKENS):
        at = text.rfind(text[-matched * size :], 0, len(text) - size)
        if at >= 0 and at % size == 0:
            following = tokens[at // size + matched :][:count]
            return (following * count)[:count]  # A copy that reaches the end is a repetition.
    return []


def _updated(estimate: float, seconds: float) -> float:
    """A busy machine only ever makes a step slower, so the estimate falls fast and rises slowly."""
    return estimate + (0.5 if seconds < estimate else 0.1) * (seconds - estimate) if estimate else seconds
