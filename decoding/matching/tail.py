"""As much of a row's text as any blocklist can need."""

import codecs
from typing import NamedTuple

from decoding.blocklist import LONGEST_PHRASE
from decoding.matching.folding import fold, join_folded

TAIL_LENGTH = LONGEST_PHRASE + 1  # One more, to tell whether a phrase begins at a word edge.


class Tail(NamedTuple):
    folded: str = ""
    pending: bytes = b""  # the first bytes of a character, three at most

    def after(self, token: bytes, match_accents: bool) -> tuple["Tail", str, int]:
        """The new tail, the whole characters that the token adds, and their folded length."""
        data = self.pending + token
        text, consumed = codecs.utf_8_decode(data, "replace", False)
        folded = join_folded(self.folded, fold(text, match_accents))
        return Tail(folded[-TAIL_LENGTH:], data[consumed:]), text, len(folded) - len(self.folded)

    def flush(self) -> str:
        """What an unfinished character becomes when the text ends here."""
        return self.pending.decode(errors="replace")


def folded_tail(text: str, match_accents: bool) -> str:
    return fold(text, match_accents)[-TAIL_LENGTH:]


def continues_a_character(token: bytes) -> bool:
    return b"\x80" <= token[:1] <= b"\xbf"
