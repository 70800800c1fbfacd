"""Finds what a network's layers really do by running it once, since each family's config says it differently."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from model.errors import UnsupportedModelError
from model.torch_backend.cache import LayerShape
from model.transformers_backend.decoder import use_attention

IMPLEMENTATION = "bridle_probe"
TOKENS = 3
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' description of a mask: (batch, head, query, key) to whether the query sees the key."""


@dataclass
class Findings:
    context_length: int
    layers: list[LayerShape] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the names of the modules that were called
    masks: list[tuple[Tensor, MaskRule]] = field(default_factory=list)


_findings: ContextVar[Findings] = ContextVar("findings")


@torch.inference_mode()
def probe(network: nn.Module, context_length: int) -> Findings:
    findings = Findings(context_length)
    use_attention(network, IMPLEMENTATION)
    with ExitStack() as hooks:
        hooks.callback(_findings.reset, _findings.set(findings))
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: findings.used.add(name)))
        positions = torch.arange(TOKENS)[None]
        network(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
    if not findings.layers:
        raise UnsupportedModelError(
            f"{type(network).__name__} has no attention layer that transformers lets Bridle replace"
        )
    return findings


def _mask(mask_function: MaskRule, dtype: torch.dtype = torch.float32, **settings: Any) -> Tensor:
    """Gives out a blank mask, by which `_attention` finds the rule that its layer follows."""
    blank = torch.zeros((1, 1, TOKENS, TOKENS), dtype=dtype)
    _findings.get().masks.append((blank, mask_function))
    return blank


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    findings, layer = _findings.get(), type(module).__name__
    for name in sorted(settings.keys() - KNOWN_TENSORS):
        if isinstance(settings[name], Tensor):
            raise UnsupportedModelError(
                f"the layer {layer} passes {name} to its attention, which Bridle does not implement"
            )
    rule = next((rule for blank, rule in findings.masks if blank is attention_mask), None)
    if rule is None or key.shape[2] != TOKENS:
        raise UnsupportedModelError(f"the layer {layer} makes its own mask or keys, which Bridle does not implement")
    window = _window(rule, findings.context_length, layer)
    findings.layers.append(LayerShape(query.shape[1], key.shape[1], key.shape[3], value.shape[3], window))
    return query.new_zeros((1, TOKENS, query.shape[1], value.shape[3])), None


def _window(rule: MaskRule, context_length: int, layer: str) -> int | None:
    """Asks the rule about the whole context, since a window may be far longer than any text that a check can run."""
    last, zero = context_length - 1, torch.tensor(0)
    queries, keys = torch.tensor([[0], [last // 2], [max(last - 1, 0)], [last]]), torch.arange(context_length)
    seen = rule(zero, zero, queries, keys).expand(len(queries), -1)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise UnsupportedModelError(
            f"the layer {layer} has attention that is neither causal nor a causal sliding window"
        )
    return window if window < context_length else None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
