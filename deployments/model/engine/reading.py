"""Turns a step's logits into what the sampler is sent: shortlists, and a guess at each token."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from decoding.arrays import Flags, Masked, Scores
from decoding.sampling.candidates import TooShortError
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import HOTTEST, LogitsError, key_of
from decoding.sampling.penalties import untimely_end_tokens
from decoding.sampling.shortlist import Omitted, Shortlist, log_total_of, shorten, weighs_whole_row, worth_listing
from decoding.spec import Options, TaskSpec
from decoding.state import Row
from decoding.steering.choose import guess
from decoding.steering.grammar import GrammarError
from deployments.messages import Step
from deployments.model.engine.grammar_masks import GrammarMasks
from model.survey import MOST_LIKELIEST, Question, Survey

if TYPE_CHECKING:
    from model.output import Output


class Draw(NamedTuple):
    """One that is expected from a step's logits."""

    at: int  # the row of the logits
    options: Options
    key: int

    @classmethod
    def of(cls, at: int, options: Options, row: Row, length: int) -> "Draw":
        """The draw that follows `length` tokens of this row."""
        return cls(at, options, key_of(options.seed, row.choice, length, row.rewinds))


class Logits:
    """One step's rows. On a GPU its methods wait for the device, so call them on the step's thread."""

    def __init__(self, output: "Output", grammars: GrammarMasks, is_on_gpu: bool, draws: Iterable[Draw]) -> None:
        """The shortlists for `draws` are made together, where the logits are. Any other is made from its whole row."""
        self._grammars = grammars
        self._rows: Output | Scores = output if is_on_gpu else output.next_logits
        self._size = size = (output.on_device if is_on_gpu else output.next_logits).shape[-1]
        # A survey knows no grammar. On a CPU, masking the whole row first costs less than a shortlist that falls short.
        wanted = (draw for draw in draws if is_on_gpu or not draw.options.grammar)
        questions = [question for draw in wanted if (question := question_for(draw, size))]
        surveys = zip(questions, output.surveys(questions), strict=True) if questions else ()
        self._surveys = {(question.row, question.key): survey for question, survey in surveys}

    def whole(self, start: int, count: int) -> Scores:
        rows = self._rows
        return rows[start : start + count] if isinstance(rows, np.ndarray) else rows.rows(start, start + count)

    def kept(self, at: int) -> "Logits | None":
        """One row, copied so that it can outlive its batch. On a GPU, computing a row again is cheaper than that."""
        if not isinstance(self._rows, np.ndarray):
            return None
        row = copy(self)
        row._rows, row._surveys = self._rows[at : at + 1].copy(), {}
        return row

    def step(self, start: int, count: int, spec: TaskSpec, rows: Sequence[Row]) -> Step:
        # At the first step every choice draws from one row, and a shortlist suits one draw.
        if count == len(rows):
            with suppress(GrammarError):  # The sampler reports it.
                return Step([self._for_row(at, spec, row) for at, row in enumerate(rows, start)])
        return Step(list(self.whole(start, count)))

    def guessed_step(self, at: int, spec: TaskSpec, output: Sequence[int], decided: Row) -> Step:
        """For a task of one row, which has generated `output`. `decided` is that row at its last decision."""
        rewinds, bans = decided.rewinds, [ban.token for ban in decided.bans if ban.position == len(output)]
        with suppress(GrammarError, LogitsError):  # The sampler reports them.
            forbidden = self._grammars.forbidden(spec, 0, output)
            unavailable: list[Masked] = [*untimely_end_tokens(spec.options, self._grammars.end_token_ids, len(output))]
            unavailable += [] if forbidden is None else [forbidden]
            unavailable += [np.array(bans)] if bans else []
            row = self._shortened(at, spec.options, key_of(spec.options.seed, 0, len(output), rewinds), forbidden)
            try:
                return Step([row], guess(Distribution(row), spec, output, rewinds, unavailable))
            except TooShortError:
                row = self.whole(at, 1)[0]
                return Step([row], guess(Distribution(row), spec, output, rewinds, unavailable))
        return Step(list(self.whole(at, 1)))

    def _for_row(self, at: int, spec: TaskSpec, row: Row) -> Scores | Shortlist:
        key = key_of(spec.options.seed, row.choice, len(row.ids), row.rewinds)
        return self._shortened(at, spec.options, key, self._grammars.forbidden(spec, row.choice, row.ids))

    def _shortened(self, at: int, options: Options, key: int, forbidden: Flags | None) -> Scores | Shortlist:
        if survey := self._surveys.get((at, key)):
            log_total = survey.log_total
            if log_total is None and options.needs_logprobs:
                log_total = log_total_of(self.whole(at, 1)[0])  # as the sampler would, bit for bit
            return shortlist_of(survey, self._size, key, log_total)
        return shorten(self.whole(at, 1)[0], options, key, forbidden)


def question_for(draw: Draw, size: int) -> Question | None:
    options = draw.options
    if (count := worth_listing(options, size)) is None or count > MOST_LIKELIEST:
        return None
    temperature = min(options.temperature, HOTTEST) if weighs_whole_row(options) else 0.0
    return Question(draw.at, count, temperature, draw.key, options.top_p < 1)


def shortlist_of(survey: Survey, size: int, key: int, log_total: float | None) -> Shortlist:
    omitted = Omitted(size, survey.floor, survey.peak)
    if survey.weight < np.inf:
        race = survey.weight, survey.weight, survey.most_speed, key, survey.heavier
        omitted = Omitted(size, survey.floor, survey.peak, *race)
    return Shortlist(survey.ids, survey.logits, omitted, log_total, survey.favourite)
