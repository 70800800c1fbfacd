"""All that a request has been given so far, whichever replicas it came from."""

from dataclasses import dataclass, field, replace

from decoding.rules.blocklist import version_of
from decoding.rules.rule import Hit
from decoding.state import Delta, FinishReason, State, Token
from decoding.steering.alternatives import PromptScore
from deployments.messages import Job, Screened, Update


@dataclass
class Choice:
    task: int
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None
    score: float | None = None
    hits: list[Hit] = field(default_factory=list)
    message: str = ""  # of a `stop` rule, where it cannot stand in the text

    @property
    def whole(self) -> Delta:
        return Delta(0, tuple(self.tokens), self.text, self.finish_reason, message=self.message)


class Transcript:
    def __init__(self, job: Job, request_id: str = "") -> None:
        self.request_id, self.screened = request_id, job.screened
        self.reply_id: str | None = None
        self.interventions = sum(each.hit.action != "report" for each in job.screened.hits)
        self.job = replace(job, screened=Screened())  # as it would be resumed
        self.prompts = [task.prompt for task in job.tasks.values()]
        self.options = job.tasks[0].spec.options
        self.seeds = [task.spec.options.seed for task in job.tasks.values()]
        self.prompt_scores: dict[int, list[PromptScore]] = {}
        self.list_version = version_of(job.screened.digest)
        self._choices: dict[int, Choice] = {}
        self._states: dict[int, State] = {}
        self._cached_tokens: dict[int, int] = {}

    @property
    def is_constrained(self) -> bool:
        """Whether the answer follows a schema or a pattern, so that a rule's message has no place in it."""
        syntax = self.options.syntax
        return self.options.grammar is not None and (syntax is None or syntax.has_fixed_answer)

    def end_stopped_tasks(self) -> list[tuple[int, Delta]]:
        """A prompt that a rule on input has stopped gets the rule's message, and no model."""
        state, choices = State((), operator_digest=self.screened.digest), range(self.options.n)
        return self.record(
            [
                Update(task, [Delta(each, (), "", "content_filter", message=message) for each in choices], state, 0)
                for task, message in self.screened.stopped.items()
            ]
        )

    def record(self, updates: list[Update]) -> list[tuple[int, Delta]]:
        """Returns the new deltas, each with its choice's index in the reply."""
        tasks, deltas = dict(self.job.tasks), []
        for update in updates:
            tasks[update.task] = tasks[update.task]._replace(state=update.state)
            if update.is_last:
                del tasks[update.task]
            self._states[update.task] = update.state
            if update.cached_tokens is not None:
                self._cached_tokens.setdefault(update.task, min(update.cached_tokens, len(self.prompts[update.task])))
            self.list_version = version_of(update.state.operator_digest)
            if update.prompt_scores is not None:
                self.prompt_scores[update.task] = update.prompt_scores
            for delta in update.deltas:
                index = update.task * self.options.n + delta.choice
                choice = self._choices.setdefault(index, Choice(update.task))
                if message := delta.message or "".join(hit.message for hit in delta.hits):
                    is_plain = not (self.options.syntax or self.options.grammar)
                    delta = delta._replace(text=delta.text + message * is_plain, message=message * (not is_plain))
                    choice.message = delta.message
                choice.tokens += delta.tokens
                choice.text += delta.text
                choice.hits += delta.hits
                self.interventions += delta.interventions
                choice.finish_reason, choice.score = delta.finish_reason, delta.score
                deltas.append((index, delta))
        self.job = replace(self.job, tasks=tasks)
        return deltas

    @property
    def choices(self) -> dict[int, Choice]:
        return dict(sorted(self._choices.items()))

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self._choices.values())

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    @property
    def rewinds(self) -> int:
        return sum(state.rewinds for state in self._states.values())
