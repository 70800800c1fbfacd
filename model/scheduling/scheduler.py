"""Decides which tokens each step computes."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from sys import maxsize

from model.scheduling.batch import PAGE_SIZE, Batch, Chunk, pages_for
from model.scheduling.pages import PagePool, root_key
from model.scheduling.rows import CachedRow, pages_needed


@dataclass(eq=False)
class ScheduledTask:
    """The rows (choices or beams) of one prompt. They all get their logits in the same step."""

    prompt_length: int
    width: int  # the most rows that it will have
    rows: list[CachedRow]
    scored: int | None = None  # prompt tokens scored so far, or None if the prompt is not being scored
    cached_tokens: int | None = None  # prompt tokens found in the prefix cache at the first prefill
    awaits_decision: bool = False


@dataclass
class Plan:
    batch: Batch = field(default_factory=Batch)
    ready: list[ScheduledTask] = field(default_factory=list)  # the tasks that get logits, in output order
    scoring: list[tuple[ScheduledTask, Chunk]] = field(default_factory=list)


class Scheduler:
    """First come, first served. When pages run out, the newest task is preempted and recomputed later."""

    def __init__(
        self, pool: PagePool, max_rows: int, prefill_tokens: int, window: int | None = None, costly_depth: int = maxsize
    ) -> None:
        self.pool = pool
        self.running: list[ScheduledTask] = []
        self.waiting: deque[ScheduledTask] = deque()
        self._max_rows, self._prefill_tokens, self._window = max_rows, prefill_tokens, window
        self._costly_depth = costly_depth

    def most_pages(self, prompt_length: int, width: int, new_tokens: int) -> int:
        """The number of pages that a task needs when it reaches its full length."""
        longest = prompt_length + max(new_tokens - 1, 0)  # The last token is never fed back.
        if self._window is not None and longest > self._window:
            return width * pages_for(self._window)
        shared = (prompt_length - 1) // PAGE_SIZE
        return shared + width * (pages_for(longest) - shared)

    def add(
        self,
        prompt: Sequence[int],
        width: int,
        scores_prompt: bool = False,
        outputs: Sequence[Sequence[int]] = ((),),
        cache: bytes = b"",
    ) -> ScheduledTask:
        """For a task resumed from another replica, `outputs` has the tokens that each row has generated.

        Only tasks with the same `cache` share cached prefixes.
        """
        prompt = prompt[-self._window :] if self._window else prompt
        root = root_key(cache)
        rows = [CachedRow([*prompt, *each], root, self._window_start(len(prompt) + len(each))) for each in outputs]
        task = ScheduledTask(len(prompt), width, rows, scored=0 if scores_prompt else None)
        self.waiting.append(task)
        return task

    def remove(self, task: ScheduledTask) -> None:
        self._release(task)
        (self.running if task in self.running else self.waiting).remove(task)

    def advance(self, task: ScheduledTask, moves: Iterable[tuple[int, int, int | None]]) -> None:
        """Replaces the rows: each move is (parent row, generated tokens to keep, next token or None)."""
        rows = []
        for parent, new_kept, token in moves:
            kept = task.prompt_length + new_kept
            tokens = task.rows[parent].tokens[:kept] + ([] if token is None else [token])
            rows.append(task.rows[parent].fork(tokens, kept, self._window_start(len(tokens)), self.pool))
        self._release(task)
        task.rows, task.awaits_decision = rows, False

    def next_plan(self) -> Plan:
        self._admit()
        plan, budget = Plan(), self._prefill_tokens
        prefilling = [task for task in self.running if _prefill_left(task)]
        # Preemption removes tasks from the end of this list, so it may shrink during the loop.
        for task in self.running:
            if not task.awaits_decision:
                # A long prompt takes only half of the prefill budget if other prompts are behind it.
                shares = _prefill_left(task) > self._prefill_tokens and task in prefilling[:-1]
                budget -= self._schedule(task, budget // 2 if shares else budget, plan)
        return plan

    def _admit(self) -> None:
        if not self.waiting:
            return
        rows = sum(task.width for task in self.running)
        pages = self.pool.free - sum(map(_pages_to_catch_up, self.running))
        while self.waiting:
            rows += self.waiting[0].width
            pages -= _pages_to_catch_up(self.waiting[0])
            if self.running and (rows > self._max_rows or pages < 0):
                return
            self.running.append(self.waiting.popleft())

    def _schedule(self, task: ScheduledTask, budget: int, plan: Plan) -> int:
        """Adds the task's next chunks to the plan, and returns how much of the prefill budget they take."""
        counts, spent = dict.fromkeys(task.rows, 0), 0
        for row in task.rows:
            if row.pending > 1 and spent < budget:
                self._reuse_prefix(task, row)
                # Attention costs more late in a long prompt, so prefill fewer tokens if other tasks share the step.
                cost = 1 + row.computed // self._costly_depth if len(self.running) > 1 else 1
                count = min(row.pending - 1, max((budget - spent) // cost, 1))
                if count and not self._extend(task, [row], count, plan):
                    break
                counts[row] = count
                spent += count * cost

        # The sampler needs all of a task's rows at once, so their last tokens must be in the same step.
        is_ready = not _prefill_left(task) and self._extend(task, task.rows, 1, plan)
        for row, count in counts.items():
            if count + is_ready:
                self._add_chunk(task, row, count + is_ready, is_ready, plan)
        if is_ready:
            task.awaits_decision = True
            plan.ready.append(task)
        elif not spent and self.running == [task] and any(row.pages for row in task.rows):
            # The only task is out of pages because its rows hold copies of the prompt. Prefill again to share one.
            self._release(task)
            return self._schedule(task, budget, plan)
        return spent

    def _reuse_prefix(self, task: ScheduledTask, row: CachedRow) -> None:
        row.reuse_prefix(self.pool, len(row.tokens) - 1 if task.scored is None else task.scored)
        if task.cached_tokens is None:
            task.cached_tokens = row.computed

    def _extend(self, task: ScheduledTask, rows: list[CachedRow], count: int, plan: Plan) -> bool:
        while pages_needed(rows, count, self.pool) > self.pool.free:
            if self.running[-1] is task:
                return False
            self._release(self.running[-1])
            self.waiting.appendleft(self.running.pop())
        for row in rows:
            row.extend(count, self.pool, plan.batch)
        return True

    def _add_chunk(self, task: ScheduledTask, row: CachedRow, count: int, wants_next: bool, plan: Plan) -> None:
        end = row.start + row.computed
        is_scored = task.scored is not None
        chunk = Chunk(row.tokens[end - count : end], row.computed - count, tuple(row.pages), wants_next, is_scored)
        plan.batch.chunks.append(chunk)
        if task.scored is not None:
            plan.scoring.append((task, chunk))
            task.scored = None if wants_next else max(task.scored, end)

    def _release(self, task: ScheduledTask) -> None:
        for row in task.rows:
            row.release(self.pool)

    def _window_start(self, length: int) -> int:
        return 0 if self._window is None else max(0, length - self._window)


def _prefill_left(task: ScheduledTask) -> int:
    return sum(max(row.pending - 1, 0) for row in task.rows)


def _pages_to_catch_up(task: ScheduledTask) -> int:
    """Estimated pages needed to finish prefill and decode one token in each row."""
    missing = sum(pages_for(len(row.tokens) - row.start) - len(row.pages) for row in task.rows)
    rereading = sum(not row.pages and row.start == 0 for row in task.rows[1:])
    return missing - rereading * ((task.prompt_length - 1) // PAGE_SIZE) + task.width
