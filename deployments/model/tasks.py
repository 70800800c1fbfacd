"""The tasks that are on this replica, each with its place in the scheduler and its job's outbox."""

import asyncio
import logging
import traceback
from dataclasses import dataclass

from decoding.logprobs import PromptScorer
from decoding.state import Decision
from deployments.messages import Failed, Job, RequestRules, Task, Update
from deployments.model.outbox import Outbox
from model.scheduling.scheduler import Scheduler
from model.scheduling.task import ScheduledTask

logger = logging.getLogger("ray.serve")


@dataclass(eq=False)
class RunningTask:
    index: int  # in its job
    task: Task
    scheduled: ScheduledTask
    rules: RequestRules
    outbox: Outbox
    scorer: PromptScorer | None


class RunningTasks:
    """A client can leave at any `await`, so every method here ignores a task that was already removed."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.by_scheduled: dict[ScheduledTask, RunningTask] = {}
        self._changed = asyncio.Event()

    def __contains__(self, running: RunningTask) -> bool:
        return running.scheduled in self.by_scheduled

    def add(self, index: int, job: Job, outbox: Outbox) -> RunningTask:
        task = job.tasks[index]
        options, is_new = task.spec.options, not task.state.operator_digest
        scorer = PromptScorer(task.prompt, options.top_logprobs) if job.scores_prompts and is_new else None
        outputs = [()] if is_new else [row.ids for row in task.state.rows]
        cache = (job.rules.tenant or "").encode()  # A shared cache would tell one tenant what another has sent.
        scheduled = self.scheduler.add(task.prompt, options.rows, scorer is not None, outputs, cache, job=outbox)
        self.by_scheduled[scheduled] = running = RunningTask(index, task, scheduled, job.rules, outbox, scorer)
        self._changed.set()
        return running

    def remove(self, running: RunningTask) -> None:
        if self.by_scheduled.pop(running.scheduled, None):
            self.scheduler.remove(running.scheduled)
            self._changed.set()

    def fail(self, running: RunningTask, failed: Failed) -> None:
        if running in self:
            running.outbox.fail(failed)
            self.remove(running)

    def fail_with(self, running: RunningTask, error: Exception) -> None:
        log_fault("A request", error)
        self.fail(running, Failed("the model replica failed on this request; the server's log has the cause"))

    def apply(self, running: RunningTask, decision: Decision) -> None:
        if running not in self:
            return
        running.task = running.task._replace(state=decision.state)
        scores, running.scorer = running.scorer.scores if running.scorer else None, None
        update = Update(running.index, decision.deltas, decision.state, running.scheduled.cached_tokens or 0, scores)
        running.outbox.put(update, len(self.scheduler.running))
        if decision.moves:
            self.scheduler.advance(running.scheduled, decision.moves)
            self._changed.set()
        else:
            self.remove(running)

    async def wait_for_a_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def log_fault(what: str, error: Exception) -> None:
    """Leaves out the exception's own text, which could quote a prompt or an entry."""
    logger.error("%s failed with %s\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
