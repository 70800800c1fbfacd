"""GPT-2."""

import torch
from torch import Tensor, nn

from model.networks.architecture import OwnArchitecture
from model.networks.network import ACTIVATION_FUNCTIONS, Attend, Network, Stored

STORED_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
STORED_MATRICES = {"qkv": "attn.c_attn", "output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


class Gpt2Block(nn.Module):
    def __init__(self, shape: OwnArchitecture, layer: int) -> None:
        super().__init__()
        self.heads, self.layer = shape.heads, layer
        self.activation = ACTIVATION_FUNCTIONS[shape.activation]
        self.attention_norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.output = nn.Linear(shape.width, shape.width)
        self.mlp_norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.up = nn.Linear(shape.width, shape.mlp_width)
        self.down = nn.Linear(shape.mlp_width, shape.width)

    def forward(self, hidden: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        hidden = hidden + self.output(attend(self.layer, *qkv.unbind(-3)))
        return torch.add(hidden, self.down(self.activation(self.up(self.mlp_norm(hidden)))))


class Gpt2(Network):
    checkpoint_prefix = "transformer."

    def __init__(self, shape: OwnArchitecture) -> None:
        super().__init__(shape)
        self.embedding = nn.Embedding(shape.vocab_size, shape.width)
        self.position_embedding = nn.Embedding(shape.context_length, shape.width)
        self.blocks = nn.ModuleList(Gpt2Block(shape, layer) for layer in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        if shape.tied_embeddings:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        dtype = self.norm.weight.dtype
        hidden: Tensor = self.embedding(tokens).to(dtype) + self.position_embedding(positions).to(dtype)
        for block in self.blocks:
            hidden = block(hidden, attend)
        return self.norm.forward(hidden)

    def stored_modules(self) -> dict[str, Stored]:
        return {
            "head": Stored(("lm_head",)),
            "embedding": Stored(("transformer.wte",)),
            "position_embedding": Stored(("transformer.wpe",)),
            "norm": Stored(("transformer.ln_f",)),
            **{
                f"blocks.{layer}.{own}": Stored((f"transformer.h.{layer}.{name}",), transposed=own in STORED_MATRICES)
                for layer in range(self.architecture.layers)
                for own, name in (STORED_NORMS | STORED_MATRICES).items()
            },
        }
