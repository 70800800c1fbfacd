"""Turns validated fields into a job for this model: tokenizes, and checks what depends on the model."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

from decoding.guard.private_values import with_edited_values
from decoding.matching.marks import mark_of
from decoding.matching.patterns import SlowPatternError
from decoding.parts.syntax import Start
from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.instructions import protected_in, unquoted
from decoding.rules.policy import Policy
from decoding.spec import MOST_LOOKAHEAD, Options, TaskSpec
from decoding.state import State
from deployments.messages import Job, Task
from deployments.policy.sources import Recall, recall_nothing
from deployments.policy.text_policy import TextPolicy
from deployments.settings import Settings
from deployments.tokenizer.chat.checker import Checker
from deployments.tokenizer.chat.dialect import Dialect
from deployments.tokenizer.chat.fitting import ChatStyle
from deployments.tokenizer.chat.grammar import Structures
from deployments.tokenizer.chat.layout import Layout
from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.fields import MOST_ROWS, Decoding
from deployments.tokenizer.http.message_fields import Message, turns_of
from deployments.tokenizer.request_rules import places_of, request_rules
from deployments.tokenizer.screening import Screen
from deployments.tokenizer.text_limit import MOST_LIMITS_TOGETHER, encode_within, text_limit
from model.chat import any_of
from model.checkpoint import Checkpoint
from model.errors import PromptError
from model.vocabulary import Vocabulary

MOST_REPLY_ENTRIES = 2**19
"""Tokens and their alternatives in one reply. This bounds what waits in memory for a slow reader."""

PLAIN = ChatStyle()


class Prompt(NamedTuple):
    place: str  # in the request
    ids: list[int]
    text: str | None  # None where a new message begins, so that the prompt cannot begin a phrase
    system_messages: tuple[str, ...] = ()
    start: Start = "content"


class Translator:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, recall: Recall = recall_nothing) -> None:
        self.settings = settings
        self.vocabulary = Vocabulary(checkpoint)
        self.rules = TextPolicy(settings, self.vocabulary.has_token, recall)
        self.dialect, self.checker = Dialect(settings, checkpoint, self.vocabulary), Checker()
        self.chat, self._structure_of = self.dialect.template, Structures(self.checker)
        self.context_length = settings.context_length(checkpoint.architecture)
        self.slides = checkpoint.architecture.slides
        self.token_bytes = [spelling or b"" for spelling in self.vocabulary.token_bytes]
        self.text_limit = text_limit(self.context_length)
        self._special_names = any_of(self.vocabulary.special_ids)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.name, self.settings.model):
            message = f"this server has the model {self.settings.name!r}, and not {name!r:.200}"
            raise ApiError(404, message, "model", "model_not_found")

    def check_ids(self, place: str, ids: Iterable[int]) -> None:
        for index, token in enumerate(ids):
            if not self.vocabulary.has_token(token):
                raise bad_field(f"{place}[{index}]", self._no_such_token(token))

    def prompts(
        self,
        given: Sequence[str | list[int]],
        add_special_tokens: bool = True,
        kept_tokens: int | None = None,
        limit: int | None = None,
    ) -> list[Prompt]:
        """With `kept_tokens`, a long text may have only the ids of its end."""
        texts = [each for each in given if isinstance(each, str)]
        encode = partial(self.vocabulary.encode, add_special_tokens=add_special_tokens)
        encode_text = encode_within(limit or self.text_limit, texts, encode, kept_tokens)
        prompts = []
        for index, each in enumerate(given):
            place = f"prompt[{index}]" if len(given) > 1 else "prompt"
            with _blaming(place):
                if isinstance(each, str):
                    prompts.append(Prompt(place, encode_text(each), each))
                else:
                    self.check_ids(place, each)
                    prompts.append(Prompt(place, each, self.vocabulary.decode(each)))
        return prompts

    def chat_prompt(self, messages: list[Message], kept_tokens: int | None = None, style: ChatStyle = PLAIN) -> Prompt:
        turns = turns_of(messages)
        system: tuple[str, ...] = ()
        if self.settings.policy:
            system = protected_in(turns, style.tools)
            turns = [
                turn | {"content": unquoted(turn["content"])} if turn["role"] == "system" else turn for turn in turns
            ]
        with _blaming("messages"):
            chat, start = self.dialect.render(turns, style)
            ids = encode_within(self.text_limit, [chat], self.chat.encode_rendered, kept_tokens)(chat)
        begun = turns[-1]["content"] if chat[-1:].isspace() else turns[-1]["content"].rstrip()
        return Prompt("messages", ids, begun if style.continues else None, system, start)

    def fitted(self, prompt: Prompt, fields: Decoding) -> Prompt:
        """As the model will read it."""
        if fields.truncate_prompt_tokens is not None and len(prompt.ids) > fields.truncate_prompt_tokens:
            ids = prompt.ids[-fields.truncate_prompt_tokens :]
            return prompt._replace(ids=ids, text=None if prompt.text is None else self.vocabulary.decode(ids))
        if not prompt.ids and not self.vocabulary.start_token_ids:
            raise bad_field(prompt.place, "it is empty, and this model has no start token; send at least one token")
        return prompt._replace(ids=prompt.ids or list(self.vocabulary.start_token_ids))

    def screen(self, tenant: str | None, may_truncate: bool) -> Screen:
        """A text that would be refused for its length is not searched first."""
        return Screen(self.rules, tenant, inf if may_truncate else MOST_LIMITS_TOGETHER * self.text_limit)

    def _with_edited_values(self, own: Policy, tenant: str | None) -> Policy:
        try:
            operator = self.rules.complete().policy.rules_for(tenant)
            return Policy(tuple(with_edited_values(own.rules, operator, self.rules.searches)))
        except (BlocklistError, SlowPatternError):
            raise ApiError(503, "the operator's rules could not be applied to private_values", code="failed") from None

    def job(
        self,
        fields: Decoding,
        screen: Screen,
        prompts: Sequence[Prompt],
        default_tokens: int,
        alternatives: int | None,
        echo: bool = False,
        layout: Layout | None = None,
    ) -> Job:
        """`prompts` are already fitted. `alternatives` is None for a reply without log-probabilities."""
        layout = layout or Layout(fields.answer)
        options = self._options(fields, alternatives, layout)
        if len(prompts) * options.rows > MOST_ROWS:
            rows = f"{len(prompts)} prompts of {options.rows} rows each"
            raise bad_field("prompt", f"{rows} are more than the {MOST_ROWS} rows that a request may have")
        scores_prompts = echo and alternatives is not None
        specs, entries = [], 0
        for prompt in prompts:
            if scores_prompts and len(prompt.ids) > self.context_length:
                raise self._too_long(prompt, 0)
            own = replace(options, max_tokens=self._max_tokens(fields, prompt, default_tokens, echo))
            seed = secrets.randbits(31) if fields.seed == -1 else fields.seed
            own = replace(own, seed=seed, lookahead=self._lookahead(own, prompt))
            specs.append(TaskSpec.of(own, prompt.ids, prompt.text or "", self.token_bytes))
            entries += own.n * (own.max_tokens + echo * len(prompt.ids)) * (1 + (alternatives or 0))
        if entries > MOST_REPLY_ENTRIES:
            size = f"the reply could hold {entries:,} tokens and alternatives, and the most is {MOST_REPLY_ENTRIES:,}"
            raise bad_field("max_tokens", f"{size}; ask for fewer tokens, choices or log-probabilities")
        # These are the costly checks, so they come last.
        self.check_ids("blocked_token_ids", fields.blocked_token_ids)
        system_messages = prompts[0].system_messages
        if sum(map(len, system_messages)) > self.text_limit:  # Truncation does not shorten what a policy protects.
            raise bad_field("messages", f"the system messages and tools have more than {self.text_limit:,} characters")
        rules = request_rules(fields, self.settings.match_accents, fields.blocked_token_ids)
        if fields.private_values:
            rules = self._with_edited_values(rules, screen.tenant)
        structure = self._structure_of(layout)._asdict()
        specs = [replace(spec, options=replace(spec.options, **structure)) for spec in specs]
        tasks = {
            index: Task(tuple(prompt.ids), spec, State.start(spec.options))
            for index, (prompt, spec) in enumerate(zip(prompts, specs, strict=True))
        }
        echoes = tuple(prompt.text or "" for prompt in prompts if echo)
        screened = screen.result
        screened = screened._replace(
            stops_calls=screened.stops_calls or any(rule.action == "stop" for rule in rules.rules),
            places=places_of(fields) if self.settings.audit_log else {},
        )
        return Job(
            tasks,
            rules,
            screen.tenant,
            screened=screened,
            system=Blocklist.of(protected=system_messages),
            stream=fields.stream,
            scores_prompts=scores_prompts,
            may_shorten=fields.lowers_its_length or not fields.lengths,
            echoes=echoes,
            reply_entries=entries,
        )

    def _max_tokens(self, fields: Decoding, prompt: Prompt, default: int, echo: bool) -> int:
        most = self.settings.max_tokens
        room = most if self.slides else self.context_length - len(prompt.ids)
        name, wanted = next(iter(fields.lengths.items()), ("max_tokens", max(min(default, room), 1)))
        if not fields.lengths:
            wanted = min(max(wanted, fields.min_tokens), most)
        elif fields.lowers_its_length:
            wanted = min(wanted, most, max(room, 1))
        if wanted > most:
            raise bad_field(name, f"it is {wanted}, and this server allows at most {most}; its --max-tokens sets that")
        if wanted == 0 and not echo:
            raise bad_field(name, "it must be at least 1, unless /v1/completions echoes the prompt")
        if wanted > room:
            raise self._too_long(prompt, wanted, name if room > 0 and fields.lengths else None)
        if fields.min_tokens > wanted:
            raise bad_field("min_tokens", f"it is {fields.min_tokens}, and {name} is {wanted}")
        return wanted

    def _lookahead(self, options: Options, prompt: Prompt) -> int:
        room = MOST_LOOKAHEAD if self.slides else self.context_length - len(prompt.ids) - options.max_tokens
        return max(min(room, MOST_LOOKAHEAD), 0) if options.max_tokens else 0

    def _too_long(self, prompt: Prompt, new_tokens: int, param: str | None = None) -> ApiError:
        message = (
            f"{param or prompt.place}: the prompt has {len(prompt.ids)} tokens and {new_tokens} more are asked for, "
            f"but the context holds {self.context_length}; send fewer, or set truncate_prompt_tokens"
        )
        return ApiError(400, message, param or prompt.place.partition("[")[0], "context_length_exceeded")

    def _options(self, fields: Decoding, alternatives: int | None, layout: Layout) -> Options:
        self.check_ids("stop_token_ids", fields.stop_token_ids)
        # A special token adds no text, so a stop string that names one could never be found in the text.
        named = [
            self.vocabulary.special_ids[name] for stop in fields.stops for name in self._special_names.findall(stop)
        ]
        if thinking := layout.syntax.thinking:  # Stop strings end only the answer.
            named = [token for token in named if mark_of(token) not in thinking.opener + thinking.closer]
        return Options(
            max_tokens=0,
            temperature=fields.temperature,
            top_k=max(fields.top_k, 0),
            top_p=fields.top_p,
            min_p=fields.min_p,
            repetition_penalty=fields.repetition_penalty,
            presence_penalty=fields.presence_penalty,
            frequency_penalty=fields.frequency_penalty,
            logit_bias=tuple((self._biased_id(key), bias) for key, bias in fields.logit_bias.items()),
            min_tokens=fields.min_tokens,
            stop_token_ids=tuple(dict.fromkeys([*fields.stop_token_ids, *named])),
            stop=fields.stops,
            ignore_eos=fields.ignore_eos,
            n=fields.n,
            num_beams=fields.num_beams,
            length_penalty=fields.length_penalty,
            top_logprobs=alternatives,
        )

    def _biased_id(self, key: str) -> int:
        if not (key.isdecimal() and len(key) < 10 and key == str(int(key))):
            raise bad_field("logit_bias", f"the key {key!r:.100} is not a token id; /tokenize gives a text's ids")
        if not self.vocabulary.has_token(int(key)):
            raise bad_field(f"logit_bias.{key}", self._no_such_token(int(key)))
        return int(key)

    def _no_such_token(self, token: int) -> str:
        return f"{token} is not a token of this model, whose ids are below {self.vocabulary.size}"


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        raise bad_field(place, str(error)) from None
    except RecursionError:
        raise bad_field(place, "a value in it is nested too deeply") from None
