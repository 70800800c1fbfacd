"""One decoder for GPT-2 and the Llama family: Llama, SmolLM2, Mistral, Qwen2 and Qwen3.

GPT-2 has layer norms, learnt positions and a plain MLP. The others have RMS norms, rotary positions and a gated MLP.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.networks.architecture import OwnArchitecture
from model.networks.rope import Rotary, rotate

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values), each [..., tokens, heads, head size], to [..., tokens, heads * head size]."""

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
NORMS: dict[str, type[nn.LayerNorm | nn.RMSNorm]] = {"gpt2": nn.LayerNorm, "llama": nn.RMSNorm}


class Block(nn.Module):
    def __init__(self, shape: OwnArchitecture, layer: int) -> None:
        super().__init__()
        self.shape, self.layer = shape, layer
        self.activation = ACTIVATION_FUNCTIONS[shape.activation]
        self.attention_norm = NORMS[shape.family](shape.width, shape.norm_epsilon)
        self.qkv = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size, shape.qkv_bias)
        if shape.qk_norm:
            self.query_norm = nn.RMSNorm(shape.head_size, shape.norm_epsilon)
            self.key_norm = nn.RMSNorm(shape.head_size, shape.norm_epsilon)
        self.output = nn.Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.mlp_norm = NORMS[shape.family](shape.width, shape.norm_epsilon)
        if shape.family == "gpt2":
            self.up = nn.Linear(shape.width, shape.mlp_width, shape.mlp_bias)
        else:
            self.gate_up = nn.Linear(shape.width, 2 * shape.mlp_width, shape.mlp_bias)
        self.down = nn.Linear(shape.mlp_width, shape.width, shape.mlp_bias)

    def forward(self, hidden: Tensor, cos_and_sin: tuple[Tensor, Tensor] | None, attend: Attend) -> Tensor:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, self.shape.head_size))
        qk, values = qkv.split_with_sizes((heads + kv_heads, kv_heads), -2)  # [..., tokens, heads, head size]
        if self.shape.qk_norm:
            qk = torch.cat((self.query_norm(qk[..., :heads, :]), self.key_norm(qk[..., heads:, :])), -2)
        if cos_and_sin:
            qk = rotate(qk, *cos_and_sin)
        queries, keys = qk.split_with_sizes((heads, kv_heads), -2)
        hidden = hidden + self.output(attend(self.layer, queries, keys, values))

        if self.shape.family == "gpt2":
            return torch.add(hidden, self.down(self.activation(self.up(self.mlp_norm(hidden)))))
        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, -1)
        return torch.add(hidden, self.down(self.activation(gate) * up))


class Network(nn.Module):
    """It keeps no cache: the caller's `attend` decides what a token sees."""

    def __init__(self, shape: OwnArchitecture) -> None:
        super().__init__()
        self.architecture = shape
        self.rotary = Rotary(shape.rope, shape.head_size) if shape.rope else None
        self.embedding = nn.Embedding(shape.vocab_size, shape.width)
        if not self.rotary:
            self.position_embedding = nn.Embedding(shape.context_length, shape.width)
        self.blocks = nn.ModuleList(Block(shape, layer) for layer in range(shape.layers))
        self.norm = NORMS[shape.family](shape.width, shape.norm_epsilon)
        self.head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        if shape.tied_embeddings:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[..., tokens] to hidden states [..., tokens, width], which `head` turns into logits."""
        hidden: Tensor = self.embedding(tokens).to(self.norm.weight.dtype)
        cos_and_sin = self.rotary.at(positions, hidden.dtype) if self.rotary else None
        if not self.rotary:
            hidden = hidden + self.position_embedding(positions).to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, cos_and_sin, attend)
        return self.norm.forward(hidden)
