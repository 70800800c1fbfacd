"""The network being trained, which is the same one that the server runs, and its optimisers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.networks.architecture import OwnArchitecture
from model.networks.network import Network
from model.torch_backend.attention import attend_causally
from model.training.muon import Muon
from model.training.recipe import Recipe

EMBEDDING_RATE = 0.01  # also used for the norms
HEAD_RATE = 0.004
MEASURED_AT_ONCE = 2048  # characters


class Learner:
    """Trains the layers' weight matrices with Muon, and the embedding, the norms and the head with Adam."""

    def __init__(self, architecture: OwnArchitecture, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self.network = Network(architecture)
        _initialise(self.network, torch.Generator().manual_seed(recipe.seed))
        self.network.to(device)

        embedding, head = self.network.embedding.weight, self.network.head.weight
        norms = [weight for weight in self.network.parameters() if weight.ndim == 1]
        matrices = [weight for weight in self.network.blocks.parameters() if weight.ndim == 2]
        self._muon = Muon(matrices, recipe.weight_decay)
        self._adam = torch.optim.Adam([{"params": [embedding, *norms]}, {"params": [head]}], betas=(0.9, 0.99))

    def learn(self, windows: Tensor, rate_share: float) -> float:
        """Takes one step, and returns the loss from before it."""
        loss = _loss(self.network, windows)
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        for group, rate in zip(self._adam.param_groups, (EMBEDDING_RATE, HEAD_RATE), strict=True):
            group["lr"] = rate * rate_share
        self._adam.step()
        self._muon.step(self._recipe.learning_rate * rate_share)
        self.network.zero_grad()
        return loss.item()

    def state(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "adam": self._adam.state_dict(), "muon": self._muon.momenta}

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self._muon.momenta, state["muon"], strict=True):
            momentum.copy_(saved)


@torch.no_grad()
def measure_loss(network: Network, windows: Tensor) -> float:
    """The mean loss, in nats per character."""
    batches = windows.split(max(1, MEASURED_AT_ONCE // (windows.shape[1] - 1)))
    return sum(_loss(network, batch).item() * len(batch) for batch in batches) / len(windows)


def _loss(network: Network, windows: Tensor) -> Tensor:
    windows = windows.to(network.embedding.weight.device)
    tokens, targets = windows[:, :-1], windows[:, 1:]
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    logits = network.head(network(tokens, positions, attend_causally))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def _initialise(network: Network, generator: torch.Generator) -> None:
    """Every block starts as the identity, and the head predicts a uniform distribution."""
    network.embedding.weight.normal_(0, 0.3, generator=generator)
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear) and name.endswith(("output", "down", "head")):
            module.weight.zero_()
        elif isinstance(module, nn.Linear):
            module.weight.normal_(0, 0.5 * module.in_features**-0.5, generator=generator)
