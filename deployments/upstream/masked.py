"""Has an engine draw among some tokens only, within its limit on the ids that a request may name."""

from collections.abc import Iterable
from itertools import chain, islice

import numpy as np

from decoding.arrays import Flags
from deployments.messages import Failed
from deployments.observations import Among, Draw, Position
from deployments.upstream.line import Access, EndedError, together
from deployments.upstream.protocol import Request, Seen

MOST_BANNING_ROUNDS = 6
REQUESTS_AT_ONCE = 8


async def draw_among(engine: Access, request: Request, wanted: Among, position: Position) -> Position:
    """Returns the position with what was found."""
    allowed, logprobs, draws = wanted.allowed.copy(), dict(position.logprobs), list(position.draws)
    rounds, is_final = 1 if wanted.is_optional else MOST_BANNING_ROUNDS, position.is_final
    for _ in range(wanted.draws):
        seen = await _draw(engine, request, allowed, logprobs, rounds)
        if seen and seen.token is not None:
            draws.append(Draw(wanted.sampling, seen.token, int(np.count_nonzero(allowed))))
        found = [seen] if seen else [] if wanted.is_optional else await _best_of_each_part(engine, request, allowed)
        is_final |= not seen or seen.token is None
        for each in found:
            logprobs = each.logprobs | logprobs
        if not (wanted.is_optional or allowed[list(logprobs)].any()):
            problem = "wrote a token that it was told not to, and listed none that is allowed"
            raise EndedError(Failed(f"the engine at {engine.server.connection.url} {problem}"))
        allowed[list(logprobs)] = False
        if not allowed.any():
            break
    return Position(tuple(draws), logprobs, is_final)


async def _draw(engine: Access, request: Request, allowed: Flags, likely: Iterable[int], rounds: int) -> Seen | None:
    """If too many are allowed and too many are not, it bans the likely ones, and then each that the engine draws."""
    ids, others = np.flatnonzero(allowed).tolist(), np.flatnonzero(~allowed).tolist()
    room = engine.adapter.most_ids - len(request.sampling.logit_bias)
    if len(ids) <= min(engine.adapter.most_ids, len(others)):
        return _if_allowed(await engine.one(request._replace(allowed=ids)), allowed)
    first = [token for token in likely if not allowed[token]]
    for attempt in range(rounds if len(others) > room else 1):
        # Tokens with low ids are the common ones.
        banned = list(islice(dict.fromkeys(chain(first, others[:room])), room))
        seen = await engine.one(request._replace(banned=banned, seed=request.seed ^ attempt << 16))
        if seen.token is None or allowed[seen.token] or seen.token in banned:
            return _if_allowed(seen, allowed)
        first.insert(0, seen.token)
    return None


async def _best_of_each_part(engine: Access, request: Request, allowed: Flags) -> list[Seen]:
    ids, size, found = np.flatnonzero(allowed).tolist(), engine.adapter.most_ids, []
    request = request._replace(sampling=request.sampling.greedy)
    parts = [request._replace(allowed=ids[start : start + size]) for start in range(0, len(ids), size)]
    for start in range(0, len(parts), REQUESTS_AT_ONCE):
        found += await together(engine.one(part) for part in parts[start : start + REQUESTS_AT_ONCE])
    return found


def _if_allowed(seen: Seen, allowed: Flags) -> Seen | None:
    return seen if seen.token is None or allowed[seen.token] else None
