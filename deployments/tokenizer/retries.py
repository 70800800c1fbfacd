"""When a job that lost its replica, or that a replica declined, is sent again, and when it is given up."""

import asyncio
import time

from deployments.cluster.condition import Condition
from deployments.messages import Declined, Failed
from deployments.tokenizer.errors import ApiError

LOSSES_BEFORE_TRIAL = 2
TRIAL_STEPS = 16
DECLINED_SECONDS = 30.0
MOST_TRIES_WHEN_FULL = 4
NO_RETRY = {"X-Should-Retry": "false"}  # OpenAI's clients would otherwise send the culprit twice more.


class Losses:
    """Finds the job that kills its replicas, among all those that lose a replica with it.

    After its second loss a job is on trial. Jobs on trial run one at a time, each until it has made a few steps, so
    only the culprit loses a replica during its trial.
    """

    def __init__(self, trials: asyncio.Lock) -> None:
        self._trials = trials
        self._total = self._since_trial = 0
        self._trial_steps_left = 0

    async def wait_for_turn(self) -> None:
        if self._since_trial >= LOSSES_BEFORE_TRIAL and not self._trial_steps_left:
            await self._trials.acquire()
            self._trial_steps_left = TRIAL_STEPS

    def record_step(self) -> None:
        if self._trial_steps_left == 1:
            self._since_trial = 0
            self.end_turn()
        elif self._trial_steps_left:
            self._trial_steps_left -= 1

    def record_loss(self, failed: Failed) -> None:
        """Raises `ApiError` if the job must not be sent again."""
        self._total += 1
        self._since_trial += 1
        if not failed.may_resume:
            raise ApiError(429 if failed.code == "queue_full" else 503, failed.message, code=failed.code)
        if self._trial_steps_left:
            message = f"{failed.message}, and the request was tried {self._total} times"
            raise ApiError(503, message, code="failed", headers=NO_RETRY)

    def end_turn(self) -> None:
        if self._trial_steps_left:
            self._trial_steps_left = 0
            self._trials.release()


class Declines:
    """The replicas' refusals to take a job, since one last took it."""

    def __init__(self) -> None:
        self.last = ""
        self._since: float | None = None
        self._times_full = 0

    def record(self, declined: Declined, condition: Condition, is_new: bool) -> None:
        """Raises `ApiError` if the job must not be sent again. `is_new` means that no replica has ever taken it."""
        self.last = declined.message
        self._times_full += declined.is_full
        if is_new and self._times_full == MOST_TRIES_WHEN_FULL:
            raise queue_full()
        if condition.outage:
            raise unavailable(condition.outage)
        # Waiting is of use while the queue moves, and while a replica starts that may take the job.
        if self._since is None or declined.is_full or condition.starting_models:
            self._since = time.monotonic()
        elif time.monotonic() - self._since > DECLINED_SECONDS:
            raise unavailable(declined.message)


def queue_full() -> ApiError:
    return ApiError(429, "the server's queue is full; try again shortly", code="queue_full")


def unavailable(cause: str) -> ApiError:
    return ApiError(503, cause, code="unavailable")
