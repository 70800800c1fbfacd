"""Turns a chat into token ids with the model's own template. A message cannot inject control tokens."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from model.checkpoint import Checkpoint
from model.errors import PromptError
from model.vocabulary import Vocabulary

# These bracket a control token's name in a message, so that it is encoded as plain text.
# They are lone surrogates, which no valid text contains.
_OPEN, _CLOSE = "\ud800", "\ud801"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end|)generation(\s*[-+]?%\})")


class ChatTemplate:
    """A template that is missing or broken fails only chats, since completions do not need it."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        settings = checkpoint.read_json("special_tokens_map.json", required=False)
        settings |= checkpoint.read_json("tokenizer_config.json", required=False)
        self._variables = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        source = _read_source(checkpoint, settings)
        self._template, self._problem = None, "this model has no chat template"
        if source:
            try:
                # Jinja has no {% generation %} tag. It only marks text for training, so a no-op `with` replaces it.
                self._template = _sandbox().from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
            except jinja2.TemplateError as error:
                self._problem = f"this model's chat template cannot be read ({error})"
        names = _control_tokens(vocabulary, settings.get("chat_control_tokens"), source)
        self._control = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
        self._fenced = re.compile(f"{_OPEN}({self._control.pattern}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    @property
    def is_usable(self) -> bool:
        return self._template is not None

    def encode(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, object] | None = None) -> list[int]:
        if self._template is None:
            raise PromptError(f"{self._problem}; send a prompt to /v1/completions or /generate instead")
        fenced = [
            {key: self._control.sub(f"{_OPEN}\\g<0>{_CLOSE}", text) for key, text in message.items()}
            for message in messages
        ]
        fixed = {"messages": fenced, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            chat = self._template.render({**(variables or {}), **self._variables, **fixed})
        except Exception as error:  # A template is a program, and can raise anything.
            cause = re.sub(f"[{_OPEN}{_CLOSE}]", "", str(error))
            raise PromptError(f"the model's chat template refused them: {cause}") from None
        return self._encode_fenced(chat)

    def _encode_fenced(self, chat: str) -> list[int]:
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


def _read_source(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str:
    path = checkpoint.folder / "chat_template.jinja"
    source = path.read_text("utf-8") if path.is_file() else settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source or ""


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
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox
