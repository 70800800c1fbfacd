"""Turns a chat into token ids with the model's own template. A message cannot inject control tokens."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from model.checkpoint import Checkpoint
from model.errors import ModelError, PromptError
from model.vocabulary import Vocabulary

THINK, END_THINK = "<think>", "</think>"
MOST_CONTROL_NAMES = 1024
"""In one chat's text. Each is tokenized apart from its neighbours, which is slow."""

# These bracket a control token's name in a message, so that it is encoded as plain text.
# They are lone surrogates, which no valid text contains.
_OPEN, _CLOSE = "\ud800", "\ud801"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CUT = "Bridle0cuts0the0chat0here "
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end|)generation(\s*[-+]?%\})")

Turn = Mapping[str, Any]
Fit = Callable[[list[Turn], Sequence[Turn]], tuple[list[Turn], Sequence[Turn]]]


class ChatTemplate:
    """A template that is missing or broken fails only chats, since completions do not need it."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, path: Path | None = None) -> None:
        self._vocabulary = vocabulary
        settings = checkpoint.read_json("special_tokens_map.json", required=False)
        settings |= checkpoint.read_json("tokenizer_config.json", required=False)
        self._variables = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        sources = {"default": _read_file(path)} if path else _read_sources(checkpoint, settings)
        self.source = source = "".join(sources.values())
        self._templates, self._problem = {}, "this model has no chat template"
        try:
            # Jinja has no {% generation %} tag. It only marks text for training, so a no-op `with` replaces it.
            self._templates = {
                name: _sandbox().from_string(_GENERATION_TAG.sub(r"\1\2with\3", text)) for name, text in sources.items()
            }
        except jinja2.TemplateSyntaxError as error:
            if path:
                raise ModelError(f"{path}, line {error.lineno}: this is no Jinja template: {error.message}") from None
            self._problem = f"this model's chat template cannot be read ({error})"
        names = set(_control_tokens(vocabulary, settings.get("chat_control_tokens"), source))
        self._control = any_of(names)
        # The assistant wrote its thinking tags as tokens, and the template looks for them in its turns.
        self._assistant_control = any_of(names - {THINK, END_THINK}) if END_THINK in source else self._control
        self._fenced = re.compile(f"{_OPEN}({self._control.pattern}){_CLOSE}|[{_OPEN}{_CLOSE}]")
        # A template that prints a dict, or JSON in ASCII, writes the brackets as escapes.
        self._escaped = re.compile(rf"\\ud800({self._control.pattern})\\ud801")
        self._needs_parts = not self._shows(_CUT) and self._shows(_as_parts(_CUT))

    @property
    def is_usable(self) -> bool:
        return "default" in self._templates

    def render(
        self,
        messages: Sequence[Turn],
        variables: Mapping[str, object] | None = None,
        tools: Sequence[Turn] = (),
        add_generation_prompt: bool = True,
        fit: Fit | None = None,
    ) -> str:
        """The text for `encode_rendered`, in which the client's control tokens are still bracketed.

        `fit` rewrites the messages and the tools after that bracketing, so the markers that it adds are real tokens.
        """
        if not self.is_usable:
            raise PromptError(f"{self._problem}; send a prompt to /v1/completions or /generate instead")
        fence = _Fence()
        turns = [
            fence(message, self._assistant_control if message["role"] == "assistant" else self._control)
            for message in messages
        ]
        tools, variables = fence(tools, self._control), fence(variables or {}, self._control)
        turns, tools = fit(turns, tools) if fit else (turns, tools)
        if self._needs_parts:
            turns = [{**turn, "content": _as_parts(turn["content"])} for turn in turns]
        fixed = {"messages": turns, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        chat = self._run({**variables, **fixed})
        return self._escaped.sub(f"{_OPEN}\\1{_CLOSE}", chat) if fence.count else chat

    def render_unfinished(
        self,
        messages: Sequence[Turn],
        variables: Mapping[str, object] | None = None,
        tools: Sequence[Turn] = (),
        fit: Fit | None = None,
    ) -> str:
        """Ends inside the last message, so that the model goes on with it."""
        last = {**messages[-1], "content": messages[-1]["content"] + _CUT}
        chat, cut, rest = self.render([*messages[:-1], last], variables, tools, False, fit).rpartition(_CUT.rstrip())
        if not cut:
            raise PromptError("the model's chat template leaves out the last message, so it cannot be continued")
        return chat if rest.startswith(" ") else chat.rstrip()  # as the template trims

    def encode_rendered(self, chat: str) -> list[int]:
        first, *rest = self._fenced.split(chat)
        ids = self._encode(first)
        for spelled, following in zip(rest[::2], rest[1::2], strict=True):
            if spelled:
                plain = self._in_mid_text(spelled, self._encode_as_plain_text)
                if self._vocabulary.tokenizer.token_to_id(spelled) in plain:
                    raise PromptError(f"one holds {spelled!r}, which this tokenizer cannot read as plain text")
                ids += plain
            if following:
                ids += self._in_mid_text(following, self._encode)
        return self._vocabulary.check_encoded(ids)

    def _run(self, variables: Mapping[str, object]) -> str:
        template = self._templates.get("tool_use" if variables["tools"] else "default", self._templates["default"])
        try:
            return template.render({"documents": None, **self._variables, **variables})
        except Exception as error:  # A template is a program, and can raise anything.
            cause = _SURROGATE.sub("", str(error))
            raise PromptError(f"the model's chat template refused them: {cause:.500}") from None

    def _shows(self, content: object) -> bool:
        """The templates of some models that also take images read only a list of parts, and skip a plain text."""
        chat = {"messages": [{"role": "user", "content": content}], "tools": None, "add_generation_prompt": True}
        try:
            return self.is_usable and _CUT.rstrip() in self._run(chat)
        except PromptError:
            return False

    def _in_mid_text(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Encodes without the space that a SentencePiece-style tokenizer puts at the start of a text."""
        lead, ids = self._encode("\n"), encode("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special_tokens=False)

    def _encode_as_plain_text(self, text: str) -> list[int]:
        tokenizer = self._vocabulary.tokenizer
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        words = tokenizer.pre_tokenizer.pre_tokenize_str(text) if tokenizer.pre_tokenizer else [(text, None)]
        return [token.id for word, _ in words for token in tokenizer.model.tokenize(word)]


class _Fence:
    """Brackets the control tokens in every string of a JSON value, keys included."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, value: Any, control: re.Pattern[str]) -> Any:
        if isinstance(value, Mapping):
            return {self(key, control): self(item, control) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, control) for item in value]
        if not isinstance(value, str):
            return value
        if not value.isascii() and _SURROGATE.search(value):
            raise PromptError("one holds half of a surrogate pair, which is not valid Unicode")
        return control.sub(self._bracket, value)

    def _bracket(self, name: re.Match[str]) -> str:
        self.count += 1
        if self.count > MOST_CONTROL_NAMES:
            raise PromptError(f"they name control tokens such as {name[0]} more than {MOST_CONTROL_NAMES:,} times")
        return _OPEN + name[0] + _CLOSE


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest name. Names share their prefixes, so that a thousand of them are as quick to find as one."""

    def tree(endings: list[str]) -> str:
        branches = [
            re.escape(first) + tree([ending[1:] for ending in group]) if first else ""
            for first, group in groupby(endings, lambda ending: ending[:1])
        ]
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    ordered = sorted(set(names), reverse=True)  # A name comes after those that go on from it.
    return re.compile(tree(ordered) if ordered else "(?!)")


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _read_sources(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, str]:
    """A model may have a second template, for chats with tools."""
    listed = settings.get("chat_template") or ""
    sources = {"default": listed} if isinstance(listed, str) else {each["name"]: each["template"] for each in listed}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for name, file in files.items():
        if (path := checkpoint.folder / file).is_file():
            sources[name] = path.read_text("utf-8")
    return {name: sources[name] for name in files if sources.get(name)}


def _read_file(path: Path) -> str:
    data = path.read_bytes()
    try:
        source = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8; save the chat template as that") from None
    if "messages" not in source or source.lstrip().startswith(('{"', "{\n", "{\r")):
        raise ModelError(f"{path} is no chat template; give a Jinja file that renders `messages`")
    return source


def _control_tokens(vocabulary: Vocabulary, declared: Sequence[str] | None, source: str) -> list[str]:
    """The special tokens, and any other added tokens that the template uses."""
    return [
        token.content
        for token in vocabulary.tokenizer.get_added_tokens_decoder().values()
        if token.special or (token.content.strip() and token.content in (source if declared is None else declared))
    ]


def _sandbox() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter escapes for HTML.
    sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
    sandbox.filters["from_json"] = json.loads
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox
