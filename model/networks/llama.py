"""The Llama family: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

import torch
from torch import Tensor, nn

from model.networks.architecture import OwnArchitecture
from model.networks.network import ACTIVATION_FUNCTIONS, Attend, Network, Stored
from model.networks.rope import Rotary, rotate


class LlamaBlock(nn.Module):
    def __init__(self, shape: OwnArchitecture, layer: int) -> None:
        super().__init__()
        self.shape, self.layer = shape, layer
        self.activation = ACTIVATION_FUNCTIONS[shape.activation]
        self.attention_norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        self.qkv = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size, shape.qkv_bias)
        if shape.qk_norm:
            self.query_norm = nn.RMSNorm(shape.head_size, shape.norm_epsilon)
            self.key_norm = nn.RMSNorm(shape.head_size, shape.norm_epsilon)
        self.output = nn.Linear(shape.heads * shape.head_size, shape.width, shape.output_bias)
        self.mlp_norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        self.gate_up = nn.Linear(shape.width, 2 * shape.mlp_width, shape.mlp_bias)
        self.down = nn.Linear(shape.mlp_width, shape.width, shape.mlp_bias)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, self.shape.head_size))
        qk, values = qkv.split_with_sizes((heads + kv_heads, kv_heads), -2)  # [..., tokens, heads, head size]
        if self.shape.qk_norm:
            qk = torch.cat((self.query_norm(qk[..., :heads, :]), self.key_norm(qk[..., heads:, :])), -2)
        queries, keys = rotate(qk, cos, sin).split_with_sizes((heads, kv_heads), -2)
        hidden = hidden + self.output(attend(self.layer, queries, keys, values))

        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, -1)
        return torch.add(hidden, self.down(self.activation(gate) * up))


class Llama(Network):
    checkpoint_prefix = "model."

    def __init__(self, shape: OwnArchitecture) -> None:
        super().__init__(shape)
        assert shape.rope is not None
        self.rotary = Rotary(shape.rope, shape.head_size)
        self.embedding = nn.Embedding(shape.vocab_size, shape.width)
        self.blocks = nn.ModuleList(LlamaBlock(shape, layer) for layer in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        self.head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        if shape.tied_embeddings:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        hidden: Tensor = self.embedding(tokens).to(self.norm.weight.dtype)
        cos, sin = self.rotary.at(positions, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, cos, sin, attend)
        return self.norm.forward(hidden)

    def stored_modules(self) -> dict[str, Stored]:
        shape = self.architecture
        query_rows, kv_rows = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        block = {
            "attention_norm": Stored(("input_layernorm",)),
            "qkv": Stored(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), (query_rows, kv_rows, kv_rows)),
            "output": Stored(("self_attn.o_proj",)),
            "mlp_norm": Stored(("post_attention_layernorm",)),
            "gate_up": Stored(("mlp.gate_proj", "mlp.up_proj"), (shape.mlp_width, shape.mlp_width)),
            "down": Stored(("mlp.down_proj",)),
        }
        if shape.qk_norm:
            block |= {"query_norm": Stored(("self_attn.q_norm",)), "key_norm": Stored(("self_attn.k_norm",))}
        return {
            "head": Stored(("lm_head",)),
            "embedding": Stored(("model.embed_tokens",)),
            "norm": Stored(("model.norm",)),
            **{
                f"blocks.{layer}.{own}": stored._replace(
                    names=tuple(f"model.layers.{layer}.{name}" for name in stored.names)
                )
                for layer in range(shape.layers)
                for own, stored in block.items()
            },
        }
