"""Bridle's mask as a logits processor for transformers' `generate`."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from llguidance import LLTokenizer

from decoding.rules.blocklist import Blocklist, Match
from decoding.spec import end_of_prompt
from decoding.steering.compiled import CompiledList
from decoding.steering.lexicon import Lexicon
from decoding.steering.other_forms import OtherForms
from decoding.steering.tokens import spell

if TYPE_CHECKING:
    import torch


class BlocklistProcessor:
    """Masks each token that would complete one of the phrases, as `on_block: "mask"` does. It cannot rewind.

    `tokenizer` is one of transformers' fast tokenizers. Use a processor for one call of `generate` at a time.
    """

    def __init__(
        self,
        tokenizer: Any,
        phrases: Iterable[str] = (),
        token_ids: Iterable[int] = (),
        match_accents: bool = False,
        match: Match = "forms",
    ) -> None:
        if match not in get_args(Match):
            raise ValueError(f'match is {match!r}; give "forms" or "words"')
        if isinstance(phrases, str):
            raise TypeError("phrases must be a list of texts, and not one text")
        self._lexicon = Lexicon(_token_bytes(tokenizer), (), match_accents)
        blocklist = Blocklist.of(phrases, map(operator.index, token_ids), match=match)
        size = len(self._lexicon.token_bytes)
        for token in (token for token in blocklist.token_ids if not 0 <= token < size):
            raise ValueError(f"the blocked token id {token} is out of range; ids run from 0 to {size - 1}")
        self._list = CompiledList(blocklist, self._lexicon)
        self._other_forms = OtherForms(blocklist, self._list, self._lexicon) if self._list.forms else None
        self._end_token = tokenizer.eos_token_id
        self._prompt_length = 0
        self._seen: set[int] = set()  # a hash of each row that this call of `generate` has shown

    def __call__(self, input_ids: "torch.Tensor", scores: "torch.Tensor") -> "torch.Tensor":
        import torch  # Here, so that the tokenizer and sampler replicas start without it.

        rows = input_ids.tolist()
        # Assisted decoding goes back and forth, but within one call each row is at most one token past a known one.
        if not all(hash(tuple(ids)) in self._seen or hash(tuple(ids[:-1])) in self._seen for ids in rows):
            self._prompt_length, self._seen = input_ids.shape[1], set()
        self._seen.update(hash(tuple(ids)) for ids in rows)

        is_masked = np.zeros((len(scores), max(scores.shape[1], len(self._lexicon.token_bytes))), bool)
        for flags, ids in zip(is_masked, rows, strict=True):
            lead = end_of_prompt(self._bytes(ids[: self._prompt_length]).decode(errors="replace"))
            text, pending = spell(b"", self._bytes(ids[self._prompt_length :]))
            for masked in (self._list.token_ids, *self._list.finishers(text, pending, lead)):
                flags[masked] = True
            if self._other_forms:
                flags[list(self._other_forms.finishers(text, pending, lead, flags))] = True
        legal = scores.masked_fill(torch.from_numpy(is_masked[:, : scores.shape[1]]).to(scores.device), -np.inf)
        # With no token left, `generate` would pick any, a blocked one included.
        if (is_stuck := legal.isneginf().all(1)).any():
            if self._end_token is None or is_masked[:, self._end_token].any():
                raise ValueError("every token is blocked here, and there is no end token to end the text with")
            legal[is_stuck, self._end_token] = 0
        return legal

    def _bytes(self, ids: list[int]) -> bytes:
        spellings = self._lexicon.token_bytes
        return b"".join(spellings[token] for token in ids if token < len(spellings))


def _token_bytes(tokenizer: Any) -> list[bytes]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError("the tokenizer must be one of transformers' fast tokenizers, as AutoTokenizer gives")
    try:
        reader = LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id or 0, slices=[])
    except ValueError:
        raise ValueError("the tokenizer must be byte-level, or SentencePiece-style with a byte fallback") from None
    added = {
        id_: b"" if each.special else each.content.encode() for id_, each in tokenizer.added_tokens_decoder.items()
    }
    return [added[id_] if id_ in added else reader.decode_bytes([id_]) for id_ in range(len(tokenizer))]
