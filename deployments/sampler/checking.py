"""Takes an upstream engine's tokens through the same `step` as Bridle's own, as far as they are known."""

from collections.abc import Callable

from decoding.guard.findings import Finding
from decoding.matching.budget import budget
from decoding.sampling.logprobs import Distribution
from decoding.spec import Options, TaskSpec
from decoding.state import Decision, Row, State
from decoding.steering.steering import Steering
from decoding.steering.tokens import truncate
from decoding.step import send, step
from deployments.observations import Checked, Observed, Position, Wanted
from deployments.sampler.reported import Reported, UnknownError

UNMEASURED = -1.0
"""Stands for a token's sureness until a match makes it matter. It is below any share, so it reads as a doubt."""

UNKNOWN = Position()


class CheckingSteering(Steering):
    """Log-probabilities slow an engine down, so this asks for them only where a decision depends on them."""

    def check(
        self,
        spec: TaskSpec,
        state: State,
        observed: Observed,
        operator_digest: str,
        seconds_for_a_step: float | None,
        is_time_up: Callable[[], bool],
    ) -> Checked:
        self._spec, self._observed = spec, observed
        decision: Decision | None = None
        wanted: tuple[Wanted, ...] = ()
        for _ in range(observed.most_steps):
            state, deltas = (decision.state, decision.deltas) if decision else (state, [])
            try:
                with budget(seconds_for_a_step):
                    decision = step(self._models(state), spec, state, self, operator_digest)
            except UnknownError as unknown:
                wanted = unknown.wanted
                break
            decision = decision._replace(deltas=deltas + decision.deltas)
            if not decision.state.rows or is_time_up():
                break
        with budget(seconds_for_a_step):
            return Checked(send(decision, spec.options, self) if decision else Decision(state, [], []), wanted)

    def with_sure_tokens(self, row: Row, model: Distribution, options: Options, is_probing: bool = False) -> Row:
        if self.has_auto and isinstance(model, Reported) and not model.position.logprobs:
            return row._replace(sure={each.token: UNMEASURED for each in model.position.draws})
        return super().with_sure_tokens(row, model, options, is_probing)

    def doubt(self, row: Row, match: Finding) -> int | None:
        while (at := super().doubt(row, match)) is not None and row.held[at].sureness == UNMEASURED:
            before, token = truncate(row, at), row.held[at]
            sure = super().with_sure_tokens(before, self._model(before), self._spec.options).sure or {}
            measured = token._replace(sureness=sure.get(token.id, 0.0))
            row = row._replace(held=(*row.held[:at], measured, *row.held[at + 1 :]))
        return at

    def _models(self, state: State) -> list[Reported]:
        """A step would find what its beams lack one beam at a time, so here it is found for all of them at once."""
        models, options, wanted = [self._model(row) for row in state.rows], self._spec.options, list[Wanted]()
        for row, model in zip(state.rows, models, strict=True) if options.num_beams > 1 else ():
            try:
                if not row.probing:
                    model.candidates(self._spec, row.ids).without(self.unavailable(row, options)).best(len(models))
            except UnknownError as unknown:
                wanted += unknown.wanted
        if wanted:
            raise UnknownError(*wanted)
        return models

    def _model(self, row: Row) -> Reported:
        position = self._observed.positions.get(row.ids[self._observed.shared :], UNKNOWN)
        return Reported(row.ids, position, self.lexicon, self._needs_favourite(row), is_probed=bool(row.probing))

    def _needs_favourite(self, row: Row) -> bool:
        """Whether the request could turn the model away from a match, which `probe_a_choice` must then notice."""
        options = self._spec.options
        is_early = len(row.ids) < options.min_tokens
        if options.has_penalties or options.grammar or (is_early and options.stop_token_ids):
            return self.blocks_text
        rules = self.operator.rules + self.request.rules
        return (is_early or options.ignore_eos) and any(rule.hides for rule, _ in rules)
