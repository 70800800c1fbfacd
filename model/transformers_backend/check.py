"""Refuses, at load, a network that runs over Bridle's pages and gives other logits than it does in transformers."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model.errors import ModelError, UnsupportedModelError
from model.scheduling.batch import Batch, Chunk
from model.torch_backend.stepper import PagedStepper
from model.transformers_backend.decoder import IMPLEMENTATION, use_attention

PROMPT, STEPS = 9, 3  # tokens, which together fit in one page
ROWS = 6  # A step of this size needs no padding.
# The largest error that rounding explains, as a share of the logits' standard deviation.
FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 0.002, 0.2


@torch.inference_mode()
def check_network(network: Any, stepper: PagedStepper, context_length: int, is_rounded: bool) -> None:
    """Leaves the network using Bridle's attention."""
    vocab_size, generator = network.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (min(PROMPT + STEPS, context_length),), generator=generator)
    use_attention(network, "eager")
    expected = network(input_ids=tokens[None].to(network.device), use_cache=False).logits[0].float()
    if not expected.isfinite().all():
        raise ModelError("this model's logits are not finite, even in transformers; try precision bfloat16 or float32")

    use_attention(network, IMPLEMENTATION)
    stepper.allocate(ROWS)
    _check_rows_stay_apart(network, stepper)
    logits = _prefill_and_decode(network, stepper, tokens.tolist(), context_length)
    errors = (logits.float() - expected).std(1) / expected.std(1)
    for stage, some in (("prefill", errors[:-STEPS]), ("decode step", errors[-STEPS:])):
        # The median, because rounding can send one token to another expert.
        if len(some) and not some.median() <= (ROUNDED_TOLERANCE if is_rounded else FLOAT32_TOLERANCE):
            raise UnsupportedModelError(
                f"Bridle cannot run {type(network).__name__} correctly: the logits of a {stage} differ "
                f"from transformers' own by {float(some.median()):.1%} of their standard deviation"
            )


def _prefill_and_decode(network: nn.Module, stepper: PagedStepper, tokens: list[int], context_length: int) -> Tensor:
    """The logits after each token. Every step begins with another request's row, at the end of its context."""

    def move_the_first_row(module: nn.Module, positional: object, named: dict[str, Tensor]) -> None:
        named["position_ids"][0, 0] = context_length - 1  # A row that was really this long would be slow to run.

    ends = range(max(len(tokens) - STEPS, 1), len(tokens) + 1)
    logits = []
    with network.register_forward_pre_hook(move_the_first_row, with_kwargs=True):
        for start, end in zip((0, *ends), ends, strict=False):
            chunks = [Chunk([0], 0, (0,), False), Chunk(tokens[start:end], start, (1,), end - start)]
            batch = Batch(chunks, fresh_pages=[] if start else [0, 1])
            logits.append(stepper.next_logits(batch, list(range(1, 1 + end - start))))
    return torch.cat(logits)


def _check_rows_stay_apart(network: Any, stepper: PagedStepper) -> None:
    """Puts NaN in one row of a batch. A recurrent or convolutional layer carries it to the others, at any precision."""
    poisoned, rows = ROWS // 2, list(range(ROWS))
    others, carriers = [row for row in rows if row != poisoned], []

    def poison(module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.tensor([poisoned], device=embedded.device), torch.nan)

    def watch(name: str, module: nn.Module, inputs: object, outputs: object) -> None:
        output = outputs[0] if isinstance(outputs, tuple) else outputs
        if isinstance(output, Tensor) and output.shape[:-1] == (1, ROWS) and output[0, others].isnan().any():
            carriers.append(f"{name} ({type(module).__name__})")

    with ExitStack() as hooks:
        hooks.enter_context(network.get_input_embeddings().register_forward_hook(poison))
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        logits = stepper.next_logits(Batch([Chunk([0], 0, (row,), True) for row in rows], fresh_pages=rows), rows)
    if logits[others].isnan().any():
        raise UnsupportedModelError(
            f"the layer {carriers[0]} mixes tokens outside attention, which Bridle does not implement "
            "(it has plain and sliding attention)"
        )
