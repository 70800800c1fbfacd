"""Whether a replica takes a job: its tenant must have room for it, and it must fit in the KV cache when alone."""

from bisect import bisect_right
from collections.abc import Collection

from deployments.messages import BUSY, Declined, Job, Refused
from model.scheduling.batch import PAGE_SIZE
from model.scheduling.scheduler import Scheduler
from model.scheduling.sharing import has_room

QUEUED_BATCHES = 10
LEAST_QUEUED_ROWS = 320


def lack_of_room(job: Job, others: Collection[int], max_rows: int) -> Declined | None:
    """`others` has the rows of the other jobs of its tenant. Wide jobs never use up the rows for a narrow one."""
    # Half a batch waits here, to take a row at the step that frees it. A job that has lost its replica never waits.
    if len(others) >= 1.5 * max_rows and not job.seen_list:
        return BUSY
    if job.rows > 1 and not has_room(job.rows, others, max(QUEUED_BATCHES * max_rows, LEAST_QUEUED_ROWS)):
        return Declined("the queue was full", is_full=True)
    return None


def most_new_tokens(job: Job, scheduler: Scheduler) -> int | Refused:
    """The most tokens that each row has room for. The lookahead is shortened to fit, and never causes a refusal."""

    def pages(new_tokens: int) -> int:
        return sum(
            scheduler.most_pages(len(prompt), spec.options.rows, min(new_tokens, spec.options.longest))
            for prompt, spec, _ in job.tasks.values()
        )

    wanted = max(task.spec.options.max_tokens for task in job.tasks.values())
    longest = max(task.spec.options.longest for task in job.tasks.values())
    if pages(longest) <= scheduler.pool.size:
        return longest
    fitting = bisect_right(range(1, longest), scheduler.pool.size, key=pages)
    needed = max(1, *(task.spec.options.min_tokens for task in job.tasks.values()))
    if fitting >= (needed if job.may_shorten else max(wanted, 1)):
        return fitting
    remedy = f"ask for at most {fitting} tokens, or for" if fitting else "send a shorter prompt, or ask for"
    return Refused(
        "max_tokens" if fitting else "prompt",
        f"the request needs room for {pages(wanted if fitting else needed) * PAGE_SIZE} tokens, and the KV cache has "
        f"room for {scheduler.pool.size * PAGE_SIZE}; {remedy} fewer prompts, choices or beams",
    )
