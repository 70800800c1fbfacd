"""Calls one of transformers' networks on packed tokens, with its attention replaced by the caller's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from itertools import count
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from model.torch_backend.attention import Scoring

IMPLEMENTATION = "bridle"

Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""(layer, queries, keys, values, scoring), each tensor [tokens, heads, size], to [tokens, heads * value size]."""

# The step's attention, and a count of its calls, which numbers the layers.
_step: ContextVar[tuple[Attend, Iterator[int]]] = ContextVar("step")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **settings: Any
) -> tuple[Tensor, None]:
    attend, layers = _step.get()
    scoring = Scoring(settings.get("scaling"), settings.get("softcap"), settings.get("s_aux"))
    queries, keys, values = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    return attend(next(layers), queries, keys, values, scoring).to(query.dtype).view(1, *queries.shape[:2], -1), None


# No mask function has this name, so transformers builds no masks.
AttentionInterface.register(IMPLEMENTATION, _attention)


def use_attention(network: nn.Module, implementation: str) -> None:
    for module in network.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "_attn_implementation"):
            config._attn_implementation = implementation


def run_decoder(
    network: Any, tokens: Tensor, positions: Tensor, attend: Attend, before_head: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns logits. `before_head` gets the hidden states [tokens, width], and returns the rows that need logits."""

    def hook(head: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (before_head(inputs[0].squeeze(0)).unsqueeze(0),)

    with ExitStack() as hooks:
        hooks.callback(_step.reset, _step.set((attend, count())))
        hooks.enter_context(network.get_output_embeddings().register_forward_pre_hook(hook))
        logits: Tensor = network(
            input_ids=tokens.unsqueeze(0), position_ids=positions.unsqueeze(0), use_cache=False
        ).logits
    return logits.squeeze(0)


def attend_to_nothing(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    return queries.new_zeros((len(queries), queries.shape[1] * values.shape[2]))
