"""A small model that guesses the large one's tokens. It draws with the same keys, so the two often agree."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from decoding.spec import TaskSpec
from decoding.state import Row
from deployments.model.engine.grammar_masks import GrammarMasks
from deployments.model.engine.reading import Draw, Logits
from deployments.model.engine.tasks import RunningTask
from model.scheduling.scheduler import Scheduler
from model.scheduling.task import ScheduledTask

if TYPE_CHECKING:
    from model.runner import Runner

Key = TypeVar("Key", bound=Hashable)


class Wanted(NamedTuple):
    """All that drafting needs of a task, copied so that another thread can read it."""

    tokens: list[int]  # the prompt and the output
    output: list[int]
    spec: TaskSpec
    decided: Row
    cache: bytes
    length: int  # of the draft

    @classmethod
    def of(cls, running: RunningTask, length: int) -> "Wanted":
        _, spec, state = running.task
        tokens = list(running.scheduled.rows[0].tokens)
        return cls(tokens, running.output, spec, state.rows[0], running.job.cache, length)


class DraftModel:
    def __init__(self, runner: "Runner", scheduler: Scheduler, grammars: GrammarMasks, context_length: int) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._grammars, self._context_length = grammars, context_length
        self._mirrors: dict[Hashable, ScheduledTask] = {}

    def draft(self, wanted: Mapping[Key, Wanted]) -> dict[Key, list[int]]:
        """It takes one pass for each token. A long prompt is read over several calls, which then draft less."""
        scheduler = self._scheduler
        fitting = {key: each for key, each in wanted.items() if self._fits(each)}
        for gone in self._mirrors.keys() - fitting.keys():
            scheduler.remove(self._mirrors.pop(gone))  # Its full pages stay in the prefix cache.
        for key, each in fitting.items():
            if key in self._mirrors:
                scheduler.follow(self._mirrors[key], each.tokens)
            else:
                self._mirrors[key] = scheduler.add(each.tokens, 1, tenant=each.cache)
        drafts: dict[Key, list[int]] = {key: [] for key in wanted}
        owners = {self._mirrors[key]: key for key in fitting}
        for _ in range(max(each.length for each in wanted.values())):
            plan = scheduler.next_plan()
            if not plan.batch.chunks:
                break
            try:
                output = self._runner.run(plan.batch)
            except Exception:
                scheduler.undo(plan)
                raise
            asked = [(wanted[owners[mirror]], drafts[owners[mirror]]) for mirror in plan.ready]
            draws = (
                Draw.of(at, each.spec.options, each.decided, len(each.output) + len(draft))
                for at, (each, draft) in enumerate(asked)
            )
            logits = Logits(output, self._grammars, self._runner.description.device == "cuda", draws)
            for at, (mirror, (each, draft)) in enumerate(zip(plan.ready, asked, strict=True)):
                if (token := logits.guessed_step(at, each.spec, each.output + draft, each.decided).guess) is not None:
                    draft.append(token)
                    if len(draft) < each.length and token not in self._grammars.end_token_ids:
                        scheduler.follow(mirror, each.tokens + draft)
        return drafts

    def _fits(self, wanted: Wanted) -> bool:
        has_pages = self._scheduler.most_pages(len(wanted.tokens), 1, wanted.length) <= self._scheduler.pool.size
        return has_pages and len(wanted.tokens) + wanted.length <= self._context_length
