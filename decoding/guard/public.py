"""`decoding.Guard`: a policy's rules and a request's, for text from any source."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from decoding.guard.guard import Release
from decoding.guard.private_values import with_edited_values
from decoding.guard.streams import Stream
from decoding.guard.texts import Searches
from decoding.matching.spans import PART_NAMES, PartName
from decoding.rules.policy import EMPTY_POLICY

OnHit = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Result:
    text: str
    hits: list[dict[str, Any]]  # as in a reply
    stopped: bool
    message: str = ""  # of a `stop` rule, where it cannot stand in the text


class Guard:
    """Takes a policy file, which is read once, or a request's rule fields, or both. Threads may share it.

    A mistake in the rules raises `ValueError`.
    """

    def __init__(
        self,
        policy: str | PathLike[str] | None = None,
        *,
        tenant: str | None = None,
        match_accents: bool = False,
        **fields: Any,
    ) -> None:
        # Here, since these bring pydantic, YAML and chardet, which take longer to import than all the rest.
        from decoding.rules.files.policy_file import read_policy
        from decoding.rules.request import RuleFields, rules_of

        if policy is None and not fields:
            raise ValueError("a Guard needs a policy file, or rules such as blocked_phrases=[...]")
        if not isinstance(policy, str | PathLike | None):
            raise TypeError("the first argument is a policy file's path; give a list as blocked_phrases=[...]")
        operator = EMPTY_POLICY if policy is None else read_policy(Path(policy), match_accents)
        if not operator.knows(tenant):
            raise ValueError(f"the policy has no tenant {tenant!r}")
        own = rules_of(RuleFields(**fields), match_accents)
        self._rules, self._searches = operator.rules_for(tenant, parts=PART_NAMES), Searches(match_accents)
        self._rules += with_edited_values(own.in_every_part(), self._rules, self._searches)
        for rule in self._rules:
            self._searches[rule.blocklist]

    def check(self, text: str, part: PartName = "content", tool: str = "") -> Result:
        """`part` says which part of a chat the text is, and `tool` whose arguments."""
        shown, hits, is_stopped = self._begin(part, tool).whole(_as_text(text))
        return Result(shown, [hit.as_json() for hit in hits], is_stopped, "".join(hit.message for hit in hits))

    def stream(
        self, chunks: Iterable[str], part: PartName = "content", tool: str = "", on_hit: OnHit | None = None
    ) -> Iterator[str]:
        """The pieces join to `check(text).text`. If `chunks` raises, what was held back is never given."""
        stream = self._begin(part, tool)
        for chunk in chunks:
            yield from _pieces(stream.feed(_as_text(chunk)), on_hit)
            if stream.is_stopped:
                return
        yield from _pieces(stream.finish(), on_hit)

    async def astream(
        self, chunks: AsyncIterable[str], part: PartName = "content", tool: str = "", on_hit: OnHit | None = None
    ) -> AsyncIterator[str]:
        stream = self._begin(part, tool)
        async for chunk in chunks:
            for piece in _pieces(stream.feed(_as_text(chunk)), on_hit):
                yield piece
            if stream.is_stopped:
                return
        for piece in _pieces(stream.finish(), on_hit):
            yield piece

    def _begin(self, part: PartName, tool: str) -> Stream:
        if part not in PART_NAMES:
            raise ValueError(f"part is {part!r}; give one of {', '.join(PART_NAMES)}")
        return Stream(self._searches.guard(self._rules, part, tool))


def _as_text(given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"a Guard reads strings, and was given {type(given).__name__}")
    return given


def _pieces(release: Release, on_hit: OnHit | None) -> list[str]:
    for hit in release.hits:
        if on_hit:
            on_hit(hit.as_json())
    return [release.text] if release.text else []
