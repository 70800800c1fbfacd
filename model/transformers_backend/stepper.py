"""Runs each step through one of transformers' networks."""

import ctypes

import torch
from torch import Tensor

from model.checkpoint import Checkpoint
from model.kernels.machine import Machine
from model.kernels.matrix import PackedMatrix
from model.kernels.memory import Arena
from model.networks.linear import activation_dtype, build_linear, weight_dtype
from model.torch_backend.attention import PagedAttention
from model.torch_backend.stepper import PagedStepper
from model.transformers_backend.check import check_network
from model.transformers_backend.decoder import attend_to_nothing, run_decoder
from model.transformers_backend.loading import explaining_errors, load_pretrained
from model.transformers_backend.packing import BuildLinear, drop_unused_parts, pack_linears
from model.transformers_backend.probe import probe


class TransformersStepper(PagedStepper):
    def __init__(
        self,
        library: ctypes.CDLL | None,
        checkpoint: Checkpoint,
        precision: str,
        device: torch.device,
        context_length: int,
        threads: int,
    ) -> None:
        """With `library`, the native kernels compute the linear layers."""
        dtype = activation_dtype(precision, device)
        self._network = load_pretrained(checkpoint, dtype, context_length)
        with explaining_errors("to run this model with Bridle's attention"):
            findings = probe(self._network, context_length)
            super().__init__(findings.layers, dtype, device)
            drop_unused_parts(self._network, findings.used)
            if device.type == "cpu" and dtype == torch.float32:
                pack_linears(self._network, findings.used, _linear_builder(library, precision, threads))
            if library and not any(weight.ndim == 3 for weight in self._network.parameters()):
                # Without experts to multiply, torch's threads would mostly spin on the native threads' cores.
                torch.set_num_threads(max(threads // 2, 1))
            # Only widens, because a network loaded in 16 bits keeps some tensors in float32 on purpose.
            self._network.to(device, dtype if dtype == torch.float32 else None)
            is_rounded = dtype != torch.float32 or precision == "int8"
            check_network(self._network, self, context_length, is_rounded)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        """Runs one token through the whole network, as many networks scale or cap their logits after the head."""
        zero = hidden.new_zeros(1, dtype=torch.int64)
        return run_decoder(self._network, zero, zero, attend_to_nothing, lambda _: hidden)

    def _next_logits(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: PagedAttention) -> Tensor:
        return run_decoder(self._network, tokens, positions, attend, lambda hidden: hidden.index_select(0, kept))

    def _hidden_states(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: PagedAttention) -> Tensor:
        taken = []

        def take(hidden: Tensor) -> Tensor:
            taken.append(hidden.index_select(0, kept))
            return hidden[:0]

        run_decoder(self._network, tokens, positions, attend, take)
        return taken[0]


def _linear_builder(library: ctypes.CDLL | None, precision: str, threads: int) -> BuildLinear:
    if library is None:
        return lambda weight, bias: build_linear(weight.float(), bias, precision)
    machine, arena = Machine(library, threads), Arena()
    return lambda weight, bias: PackedMatrix(machine, arena, weight, bias, weight_dtype(weight, precision), False)
