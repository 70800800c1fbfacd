"""Decides which tokens each step computes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from sys import maxsize

from model.scheduling.batch import PAGE_SIZE, Batch, Chunk, pages_for
from model.scheduling.occupancy import Occupancy
from model.scheduling.pages import PagePool, root_key
from model.scheduling.rows import CachedRow, pages_needed
from model.scheduling.sharing import PrefillBudget, Turns, rows_by_job
from model.scheduling.task import ScheduledTask

LONE_STEP_FACTOR = 4
"""A step that reads a lone prompt may take this many times as long. A request that arrives must wait for its end."""


@dataclass
class Plan:
    batch: Batch = field(default_factory=Batch)
    tasks: list[ScheduledTask] = field(default_factory=list)  # those with a chunk in the batch
    ready: list[ScheduledTask] = field(default_factory=list)  # those that get logits, in output order
    scoring: list[tuple[ScheduledTask, Chunk]] = field(default_factory=list)


class Scheduler:
    """Running tasks hold pages, and take turns if they have more rows than one step has.

    When pages run out, the newest task of the tenant with the most pages is preempted, and recomputed later.
    """

    def __init__(
        self,
        pool: PagePool,
        max_rows: int,
        prefill_tokens: int,
        window: int | None = None,
        costly_depth: int = maxsize,
        prefill_beside_streams: int | None = None,
        small_steps_are_quick: bool = False,
    ) -> None:
        """`prefill_beside_streams` is the prefill budget of a step for which running replies are waiting.

        `small_steps_are_quick` holds on a CPU. On a GPU, a step of one row takes about as long as a full one.
        """
        self._prefill_beside_streams = prefill_beside_streams or prefill_tokens
        self.pool = pool
        self._occupancy, self._turns = Occupancy(pool, max_rows), Turns(max_rows, prefill_tokens, small_steps_are_quick)
        self.max_rows, self.prefill_tokens, self._window = max_rows, prefill_tokens, window
        self._costly_depth = costly_depth
        self._step, self._arrivals = 0, 0

    @property
    def running(self) -> list[ScheduledTask]:
        return self._occupancy.running

    @property
    def waiting(self) -> list[ScheduledTask]:
        return self._occupancy.waiting

    def rows_by_job(self, tenant: bytes | None = None) -> dict[object, int]:
        """Running or waiting, of one tenant or of all."""
        return rows_by_job(task for task in (*self.running, *self.waiting) if tenant in (None, task.tenant))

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
        tenant: bytes = b"",
        job: object = None,
        max_tokens: int = maxsize,
    ) -> ScheduledTask:
        """For a task resumed from another replica, `outputs` has the tokens that each row has generated.

        Only tasks of one tenant share cached prefixes. Tasks with the same `job` count as one when their tenant's rows
        are shared out.
        """
        prompt = prompt[-self._window :] if self._window else prompt
        root = root_key(tenant)
        rows = [CachedRow([*prompt, *each], root, self._window_start(len(prompt) + len(each))) for each in outputs]
        self._arrivals += 1
        job = object() if job is None else job
        scored = 0 if scores_prompt else None
        task = ScheduledTask(len(prompt), width, rows, job, tenant, max_tokens, self._arrivals, scored=scored)
        self.waiting.append(task)
        return task

    def remove(self, task: ScheduledTask) -> None:
        task.release(self.pool)
        (self.running if task in self.running else self.waiting).remove(task)

    def advance(self, task: ScheduledTask, moves: Iterable[tuple[int, int, int | None]]) -> None:
        """Replaces the rows: each move is (parent row, generated tokens to keep, next token or None)."""
        rows = []
        for parent, new_kept, token in moves:
            kept = task.prompt_length + new_kept
            tokens = task.rows[parent].tokens[:kept] + ([] if token is None else [token])
            rows.append(task.rows[parent].fork(tokens, kept, self._window_start(len(tokens)), self.pool))
        task.release(self.pool)
        task.rows, task.awaits_decision, task.has_begun, task.is_suspect = rows, False, True, False
        task.draft, task.steps_shut_out, task.turn_tokens = [], 0, max(task.turn_tokens - 1, 0)

    def follow(self, task: ScheduledTask, tokens: list[int]) -> None:
        """Gives a task of one row these tokens, and keeps what is cached of their beginning."""
        row = task.rows[0]
        shared = min(len(row.tokens), len(tokens))
        while row.tokens[:shared] != tokens[:shared]:
            shared -= 1
        followed = row.fork(tokens, shared, self._window_start(len(tokens)), self.pool)
        task.release(self.pool)
        task.rows, task.awaits_decision = [followed], False

    def next_plan(self) -> Plan:
        self._step += 1
        self._occupancy.admit(self._step)
        runnable = [task for task in self.running if not task.awaits_decision]
        suspect = next((task for task in runnable if task.is_suspect), None)
        candidates = [task for task in runnable if task.job is suspect.job] if suspect else self.running
        plan = self._plan(self._turns.choose(candidates, self._step))
        if plan.batch.chunks:
            return plan
        # The chosen tasks were out of pages. The first running task can take pages from any other.
        return self._plan([task for task in self.running if not task.awaits_decision][:1])

    def undo(self, plan: Plan) -> None:
        """Forgets a step that failed. Its tasks become suspects, and every task is computed again from its tokens."""
        for task in plan.tasks:
            task.awaits_decision, task.is_suspect = False, True
        for task in filter(lambda task: task.draft, plan.ready):
            del task.rows[0].tokens[-len(task.draft) :]
            task.draft = []
        for task, chunk in reversed(plan.scoring):
            task.scored = chunk.start
        for task in self.running:
            task.release(self.pool)
        self.pool.withdraw_all()  # The prefix cache already lists pages that the step never filled.

    def _plan(self, tasks: list[ScheduledTask]) -> Plan:
        # A task that awaits a decision is in no step, but will have to wait for the end of this one.
        has_streams = any(task.has_begun and not task.prefill_left for task in tasks)
        has_streams = has_streams or any(task.awaits_decision for task in self.running)
        tokens = self._prefill_beside_streams if has_streams else self.prefill_tokens
        plan, budget = Plan(), PrefillBudget(tasks, tokens, self.prefill_tokens)
        for task in tasks:
            if task not in self.running:  # An earlier task of this step has taken its pages.
                break
            chunks_before = len(plan.batch.chunks)
            budget.spend(task, self._schedule(task, budget.offer(task), plan))
            task.last_turn = self._step
            if len(plan.batch.chunks) > chunks_before:
                plan.tasks.append(task)
        return plan

    def _schedule(self, task: ScheduledTask, budget: int, plan: Plan) -> int:
        """Adds the task's next chunks to the plan, and returns how much of the prefill budget they take."""
        counts, spent = dict.fromkeys(task.rows, 0), 0
        for row in task.rows:
            if row.pending > 1 and spent < budget:
                self._reuse_prefix(task, row)
                # Attention costs more late in a long prompt, so prefill fewer tokens there.
                depth = self._costly_depth * (1 if len(self.running) > 1 else LONE_STEP_FACTOR)
                cost = task.token_cost + row.computed // depth
                count = min(row.pending - 1, max((budget - spent) // cost, 1))
                if count and not self._extend(task, [row], count, plan):
                    break
                counts[row] = count
                spent += count * cost

        # The sampler needs all of a task's rows at once, so their last tokens must be in the same step.
        is_ready = not task.prefill_left and self._extend(task, task.rows, 1, plan)
        wanted = 1 + self._add_draft(task, plan) if is_ready else 0
        for row, count in counts.items():
            if count + wanted:
                self._add_chunk(task, row, count + wanted, wanted, plan)
        if is_ready:
            task.awaits_decision = True
            plan.ready.append(task)
        elif not spent and self.running == [task] and any(row.pages for row in task.rows):
            # The only task is out of pages because its rows hold copies of the prompt. Prefill again to share one.
            task.release(self.pool)
            return self._schedule(task, budget, plan)
        return spent

    def _add_draft(self, task: ScheduledTask, plan: Plan) -> int:
        """A draft takes only pages that are free, and is dropped where it would make a window slide."""
        row, count = task.rows[0], len(task.draft)
        if (
            not count
            or self._window_start(len(row.tokens) + count)
            or pages_needed([row], count, self.pool) > self.pool.free
        ):
            task.draft = []
            return 0
        row.tokens += task.draft
        row.extend(count, self.pool, plan.batch)
        return count

    def _reuse_prefix(self, task: ScheduledTask, row: CachedRow) -> None:
        row.reuse_prefix(self.pool, len(row.tokens) - 1 if task.scored is None else task.scored)
        if task.cached_tokens is None:
            task.cached_tokens = row.computed

    def _extend(self, task: ScheduledTask, rows: list[CachedRow], count: int, plan: Plan) -> bool:
        while pages_needed(rows, count, self.pool) > self.pool.free:
            if self.running[-1] is task:
                return False
            self._occupancy.preempt(self.running[-1])
        for row in rows:
            row.extend(count, self.pool, plan.batch)
        return True

    def _add_chunk(self, task: ScheduledTask, row: CachedRow, count: int, wants_next: int, plan: Plan) -> None:
        end = row.start + row.computed
        is_scored = task.scored is not None
        chunk = Chunk(row.tokens[end - count : end], row.computed - count, tuple(row.pages), wants_next, is_scored)
        plan.batch.chunks.append(chunk)
        if task.scored is not None:
            plan.scoring.append((task, chunk))
            task.scored = None if wants_next else max(task.scored, end)

    def _window_start(self, length: int) -> int:
        return 0 if self._window is None else max(0, length - self._window)
