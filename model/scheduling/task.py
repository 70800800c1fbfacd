"""One prompt of a request, as the scheduler sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from model.scheduling.batch import PAGE_SIZE, pages_for
from model.scheduling.pages import PagePool
from model.scheduling.rows import CachedRow


@dataclass(eq=False)
class ScheduledTask:
    """The rows (choices or beams) of one prompt. They all get their logits in the same step."""

    prompt_length: int
    width: int  # the most rows that it will have
    rows: list[CachedRow]
    job: object  # the same for all the tasks of one request
    tenant: bytes
    max_tokens: int  # that a row may generate
    arrival: int  # its place in the order in which tasks were added
    last_turn: int = 0  # the step in which it last ran, or was admitted
    steps_shut_out: int = 0  # since its last token, those in which it lacked pages and its tenant had none
    turn_tokens: int = 0  # it keeps its pages against other tenants for this many more tokens
    scored: int | None = None  # prompt tokens scored so far, or None if the prompt is not being scored
    token_cost: int = 1  # of the prefill budget, for each token; more where scoring the prompt is slow
    cached_tokens: int | None = None  # prompt tokens found in the prefix cache at the first prefill
    draft: list[int] = field(default_factory=list)  # tokens to try after its one row; the step may drop them
    awaits_decision: bool = False
    has_begun: bool = False  # it has had its first decision
    is_suspect: bool = False  # it was in a step that failed, so its job runs alone until its next decision

    @property
    def generated(self) -> int:
        return len(self.rows[0].tokens) - self.prompt_length

    @property
    def prefill_left(self) -> int:
        return sum(max(row.pending - 1, 0) for row in self.rows)

    @property
    def pages_to_catch_up(self) -> int:
        """Estimated pages needed to finish prefill and decode one token in each row."""
        missing = sum(pages_for(len(row.tokens) - row.start) - len(row.pages) for row in self.rows)
        rereading = sum(not row.pages and row.start == 0 for row in self.rows[1:])
        return missing - rereading * ((self.prompt_length - 1) // PAGE_SIZE) + self.width

    @property
    def size(self) -> int:
        """Estimated pages that it holds once it has caught up."""
        row = self.rows[0]
        length = len(row.tokens) - row.start
        unshared = length if row.start else length - self.prompt_length
        return pages_for(length) + (self.width - 1) * pages_for(unshared + 1)

    def release(self, pool: PagePool) -> None:
        for row in self.rows:
            row.release(pool)


def by_tenant(tasks: Iterable[ScheduledTask]) -> dict[bytes, list[ScheduledTask]]:
    groups: dict[bytes, list[ScheduledTask]] = {}
    for task in tasks:
        groups.setdefault(task.tenant, []).append(task)
    return groups
