"""`"truncation": "auto"`: drops a chat's oldest turns, so that it fits the context."""

from bisect import bisect_left
from collections.abc import Callable

from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.message_fields import Message
from deployments.tokenizer.jobs import Prompt


def newest_that_fit(
    messages: list[Message], prompt_of: Callable[[list[Message]], Prompt], most_tokens: int, wanted_tokens: int
) -> Prompt:
    """A chat of more than `most_tokens` is cut to `wanted_tokens`, or as near to that as it can be.

    System messages stay, a call stays with its results, and so does the question that they answer.
    """

    def from_(cut: int) -> list[Message]:
        asked = max((at for at in range(cut + 1) if messages[at].role == "user"), default=cut)
        return [each for at, each in enumerate(messages) if at >= cut or at == asked or each.is_system]

    def fitting(cut: int, tokens: int) -> Prompt | None:
        try:
            prompt = prompt_of(from_(cut))
        except ApiError:  # It has too much text. Any other fault is raised again below.
            return None
        return prompt if len(prompt.ids) <= tokens else None

    if whole := fitting(0, most_tokens):
        return whole
    # An answer goes with its question, but a long run of calls can be cut between any two.
    cuts = [at for at, each in enumerate(messages) if each.role == "user" or each.tool_calls] or [0]
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fitting(cut, wanted_tokens) is not None)
    return prompt_of(from_(cuts[first]))
