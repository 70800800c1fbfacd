"""Decides which tokens each step computes."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from sys import maxsize

from model.batch import PAGE_SIZE, Batch, Chunk, pages_for
from model.pages import PagePool
from model.rows import Row, pages_needed


@dataclass(eq=False)
class Group:
    """One prompt's rows, its choices or its beams, which get their logits in the same step."""

    prompt_length: int
    width: int  # the most rows that it will have
    rows: list[Row]
    scored: int | None = None  # while every prompt token's logits are wanted: how many have been given
    cached_tokens: int | None = None  # of the prompt, found in the cache when it was first read
    awaits_decision: bool = False


@dataclass
class Plan:
    batch: Batch = field(default_factory=Batch)
    ready: list[Group] = field(default_factory=list)  # their rows' logits come out, in this order
    scoring: list[tuple[Group, Chunk]] = field(default_factory=list)


class Scheduler:
    """First come, first served. When pages run out, the newest group gives its own up and is recomputed later."""

    def __init__(
        self, pool: PagePool, max_rows: int, prefill_tokens: int, window: int | None = None, costly_depth: int = maxsize
    ) -> None:
        self.pool = pool
        self.running: list[Group] = []
        self.waiting: deque[Group] = deque()
        self._max_rows, self._prefill_tokens, self._window = max_rows, prefill_tokens, window
        self._costly_depth = costly_depth

    def most_pages(self, prompt_length: int, width: int, new_tokens: int) -> int:
        """What a group needs at its longest."""
        longest = prompt_length + max(new_tokens - 1, 0)  # The last token is never fed back.
        if self._window is not None and longest > self._window:
            return width * pages_for(self._window)
        shared = (prompt_length - 1) // PAGE_SIZE
        return shared + width * (pages_for(longest) - shared)

    def add(
        self, prompt: Sequence[int], width: int, scores_prompt: bool = False, outputs: Sequence[Sequence[int]] = ((),)
    ) -> Group:
        """`outputs` has each row's new tokens, for a group that was begun elsewhere."""
        prompt = prompt[-self._window :] if self._window else prompt
        rows = [Row([*prompt, *output], self._window_start(len(prompt) + len(output))) for output in outputs]
        group = Group(len(prompt), width, rows, scored=0 if scores_prompt else None)
        self.waiting.append(group)
        return group

    def remove(self, group: Group) -> None:
        self._release(group)
        (self.running if group in self.running else self.waiting).remove(group)

    def advance(self, group: Group, moves: Iterable[tuple[int, int, int | None]]) -> None:
        """Replaces the rows: each move is (parent row, new tokens kept, next token if any)."""
        rows = []
        for parent, new_kept, token in moves:
            kept = group.prompt_length + new_kept
            tokens = group.rows[parent].tokens[:kept] + ([] if token is None else [token])
            rows.append(group.rows[parent].fork(tokens, kept, self._window_start(len(tokens)), self.pool))
        self._release(group)
        group.rows, group.awaits_decision = rows, False

    def next_plan(self) -> Plan:
        self._admit()
        plan, budget = Plan(), self._prefill_tokens
        prefilling = [group for group in self.running if _prefill_left(group)]
        # Groups are taken from the end to make room, so this list may shrink ahead of the loop.
        for group in self.running:
            if not group.awaits_decision:
                # A long prompt leaves half of the step to those behind it.
                shares = _prefill_left(group) > self._prefill_tokens and group in prefilling[:-1]
                budget -= self._schedule(group, budget // 2 if shares else budget, plan)
        return plan

    def _admit(self) -> None:
        if not self.waiting:
            return
        rows = sum(group.width for group in self.running)
        pages = self.pool.free - sum(map(_pages_to_catch_up, self.running))
        while self.waiting:
            rows += self.waiting[0].width
            pages -= _pages_to_catch_up(self.waiting[0])
            if self.running and (rows > self._max_rows or pages < 0):
                return
            self.running.append(self.waiting.popleft())

    def _schedule(self, group: Group, budget: int, plan: Plan) -> int:
        """Adds the group's next chunks to the plan, and returns how much of the prefill budget they take."""
        counts, spent = dict.fromkeys(group.rows, 0), 0
        for row in group.rows:
            if row.pending > 1 and spent < budget:
                self._reuse_prefix(group, row)
                # Deep in a prompt a token costs more, so fewer are read while others wait for the step.
                cost = 1 + row.computed // self._costly_depth if len(self.running) > 1 else 1
                count = min(row.pending - 1, max((budget - spent) // cost, 1))
                if count and not self._extend(group, [row], count, plan):
                    break
                counts[row] = count
                spent += count * cost

        # The rows' last tokens go together or not at all.
        is_ready = not _prefill_left(group) and self._extend(group, group.rows, 1, plan)
        for row, count in counts.items():
            if count + is_ready:
                self._add_chunk(group, row, count + is_ready, is_ready, plan)
        if is_ready:
            group.awaits_decision = True
            plan.ready.append(group)
        elif not spent and self.running == [group] and any(row.pages for row in group.rows):
            # Stuck though alone: its rows hold twins of pages that they will share when read afresh.
            self._release(group)
            return self._schedule(group, budget, plan)
        return spent

    def _reuse_prefix(self, group: Group, row: Row) -> None:
        row.reuse_prefix(self.pool, len(row.tokens) - 1 if group.scored is None else group.scored)
        if group.cached_tokens is None:
            group.cached_tokens = row.computed

    def _extend(self, group: Group, rows: list[Row], count: int, plan: Plan) -> bool:
        while pages_needed(rows, count, self.pool) > self.pool.free:
            if self.running[-1] is group:
                return False
            self._release(self.running[-1])
            self.waiting.appendleft(self.running.pop())
        for row in rows:
            row.extend(count, self.pool, plan.batch)
        return True

    def _add_chunk(self, group: Group, row: Row, count: int, wants_next: bool, plan: Plan) -> None:
        end = row.start + row.computed
        is_scored = group.scored is not None
        chunk = Chunk(row.tokens[end - count : end], row.computed - count, tuple(row.pages), wants_next, is_scored)
        plan.batch.chunks.append(chunk)
        if group.scored is not None:
            plan.scoring.append((group, chunk))
            group.scored = None if wants_next else max(group.scored, end)

    def _release(self, group: Group) -> None:
        for row in group.rows:
            row.release(self.pool)

    def _window_start(self, length: int) -> int:
        return 0 if self._window is None else max(0, length - self._window)


def _prefill_left(group: Group) -> int:
    return sum(max(row.pending - 1, 0) for row in group.rows)


def _pages_to_catch_up(group: Group) -> int:
    """About what the group will take before its next token but one."""
    missing = sum(pages_for(len(row.tokens) - row.start) - len(row.pages) for row in group.rows)
    rereading = sum(not row.pages and row.start == 0 for row in group.rows[1:])
    return missing - rereading * ((group.prompt_length - 1) // PAGE_SIZE) + group.width
