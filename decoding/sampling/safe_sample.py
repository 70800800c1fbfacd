"""Masked nucleus sampling for torch tensors, from the functions that the sampler runs."""

from typing import TYPE_CHECKING

import numpy as np

from decoding.arrays import apply_mask
from decoding.sampling.nucleus import check_logits, draw, nucleus

if TYPE_CHECKING:
    import torch


def safe_nucleus_sample(
    logits: "torch.Tensor", p: float, blocked_token_ids: "torch.Tensor", generator: "torch.Generator | None" = None
) -> "torch.Tensor":
    """Draws one token for each row of `logits`, [batch, vocab] -> [batch], and never a blocked one.

    The draw is from the smallest set of likeliest unblocked tokens whose mass reaches `p`. `logits` is left
    unchanged. Raises `ValueError` when a row has no token left or an id is out of range.
    """
    import torch  # Here, so that the tokenizer and sampler replicas start without it.

    if logits.ndim != 2:
        raise ValueError(f"logits must be [batch, vocab], not {list(logits.shape)}")
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    given = torch.as_tensor(blocked_token_ids)
    if given.numel() and (given.is_floating_point() or given.dtype == torch.bool):
        raise ValueError(f"blocked_token_ids must hold integers, not {given.dtype}")
    blocked = given.flatten().long().cpu().numpy()
    vocab = logits.shape[1]
    for token in blocked[(blocked < 0) | (blocked >= vocab)]:
        raise ValueError(f"the blocked token id {token} is out of range; ids run from 0 to {vocab - 1}")

    keys = torch.randint(2**63 - 1, (len(logits),), generator=generator, device=generator.device if generator else None)
    tokens = []
    for index, (row, key) in enumerate(zip(logits.detach().float().cpu().numpy(), keys.tolist(), strict=True)):
        # Masked first, so a blocked token never takes room in the nucleus.
        legal = apply_mask(row, [blocked])
        if np.all(legal == -np.inf):
            raise ValueError(f"row {index} has no token left")
        check_logits(legal)
        tokens.append(draw(*nucleus(legal, top_p=p), key))
    return torch.tensor(tokens, dtype=torch.long, device=logits.device)
