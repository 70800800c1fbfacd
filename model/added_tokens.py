"""The tokens that a checkpoint declares outside tokenizer.json, read as transformers reads them."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from model.checkpoint import Checkpoint
from model.errors import ModelError

END_ROLES = ("eos_token", "eot_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_declared_tokens(tokenizer: Tokenizer, checkpoint: Checkpoint) -> list[int]:
    """Returns the ids of the tokens that the tokenizer's settings name as the end of a text or of a turn."""
    settings = checkpoint.read_json("tokenizer_config.json", required=False)
    numbered = settings.get("added_tokens_decoder")
    if numbered is None:  # The older layout has two more files.
        settings |= checkpoint.read_json("special_tokens_map.json", required=False)
        older = checkpoint.read_json("added_tokens.json", required=False)
        known = _added_names(tokenizer)
        numbered = {token: name for name, token in older.items() if name not in known}
    try:
        special = _special_tokens(settings)
        special_names = set(map(_name, special))
        in_order = [numbered[token] for token in sorted(numbered, key=int)]
        tokenizer.add_tokens([_added_token(token, _name(token) in special_names) for token in in_order])
        known = _added_names(tokenizer)
        tokenizer.add_tokens([_added_token(token, True) for token in special if _name(token) not in known])
        ends = [tokenizer.token_to_id(_name(settings[role])) for role in END_ROLES if settings.get(role)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"the added tokens in {checkpoint.name}'s tokenizer_config.json are malformed: {error!r}"
        ) from None
    return [token for token in ends if token is not None]


def _special_tokens(settings: Mapping[str, Any]) -> list[Any]:
    # transformers numbers new tokens in this order.
    standard = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    roles = dict.fromkeys([*standard, *(role for role in settings if role.endswith("_token"))])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ()
    tokens = [*map(settings.get, roles), *(extra.values() if isinstance(extra, dict) else extra)]
    return [token for token in tokens if token and isinstance(token, str | dict)]


def _added_names(tokenizer: Tokenizer) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _name(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(token: str | dict[str, Any], is_special: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in FLAGS if flag in token}
    return AddedToken(_name(token), **flags | ({"special": True} if is_special else {}))
