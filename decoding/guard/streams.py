"""Guards a text that another program writes. Unlike a sampler, that program cannot be asked to run on at a cut."""

import re
from collections.abc import Sequence
from copy import copy
from os.path import commonprefix

from decoding.guard.guard import Guard, Release
from decoding.guard.texts import fed, joined

SHORTEST_VALUE = 7
"""Less than this of a number or an address gives nothing away."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_SENTENCE_ENDS = ".!?:…。！？"
_PLAIN_WORDS = re.compile(rf"(?:[^\W\d_]|[\s'’,*])*+[{_SENTENCE_ENDS}]*+\s*")


class Stream:
    """Gives nothing more once a rule has stopped it."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self.is_stopped, self._is_paused = guard, False, False
        self._half = ""  # of a character, which JSON lets a chunk end with
        self._ahead = ""  # shown at a pause, though the guard still holds it

    def feed(self, text: str) -> Release:
        text, self._half, self._is_paused = self._half + text, "", False
        if not text.isascii() and _SURROGATE.search(text):
            if "\ud800" <= text[-1] < "\udc00":
                text, self._half = text[:-1], text[-1]
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return self._shown(fed(self._guard, text)) if text and not self.is_stopped else Release()

    def finish(self, is_cut: bool = False, stops: Sequence[str] = ()) -> Release:
        """`stops` are stop strings, at any of which the writer may have cut the text without saying so."""
        half, self._half = self._half, ""
        last = self.feed("\ufffd" * len(half))
        if self.is_stopped:
            return last
        return joined([last, self._shown(self._guard.finish(is_cut or any(map(self._could_be_cut_by, stops))))])

    def whole(self, text: str) -> Release:
        return joined([self.feed(text), self.finish()])

    def pause(self) -> Release:
        """Call it when the API turns to another field. Held text that is only a sentence's plain end is shown now.

        A `stop` rule's match at the end counts now too, so that the other text is not sent.
        """
        held, was_paused, self._is_paused = self._guard.unsent, self._is_paused, True
        if was_paused or not held:
            return Release()
        if (ending := copy(self._guard).finish()).is_stopped:
            return self.finish()
        if ending != Release(held) or held[-1].isalpha() or not _PLAIN_WORDS.fullmatch(held):
            return Release()
        if held.rstrip()[-1:] not in _SENTENCE_ENDS and copy(self._guard).finish(is_cut=True) != ending:
            return Release()
        shown, self._ahead = held[len(self._ahead) :], held
        return Release(shown)

    def go_on_with(self, guard: Guard) -> None:
        """For a change of rules in the middle of the text."""
        guard.state, self._guard = self._guard.state._replace(held=self._guard.unsent), guard

    def _could_be_cut_by(self, stop: str) -> bool:
        held, trial = self._guard.unsent, copy(self._guard)
        if not held:
            return False
        cut, release = trial.state.source_length + len(held), trial.feed(stop)
        is_a_value = len(held) >= SHORTEST_VALUE and not _PLAIN_WORDS.fullmatch(held)
        if is_a_value and stop.strip() and trial.unsent == held + stop:
            return True
        hits = release.hits + (() if release.is_stopped else trial.finish().hits)
        return any(hit.source_at < cut < hit.source_at + hit.source_length for hit in hits if hit.action != "report")

    def _shown(self, release: Release) -> Release:
        self.is_stopped = release.is_stopped
        if not self._ahead:
            return release
        same = len(commonprefix((self._ahead, release.text)))  # noqa: RUF071  # These are no paths.
        self._ahead = self._ahead[same:] if same == len(release.text) else ""
        return release._replace(text=release.text[same:])
