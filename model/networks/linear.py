"""Each precision's data types, and its matrix product on torch's operators."""

import torch
from torch import Tensor, nn

from model.kernels.rounding import INT4, Balance, find_balance, round_inputs, round_weights

FLOAT16_MAX = torch.finfo(torch.float16).max


class HalfWeightLinear(nn.Module):
    """float16 weights and float32 arithmetic: a decode step reads half the bytes."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self._product = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._product(inputs, self._packed)
        return outputs


class OneDnnLinear(nn.Module):
    """float32 weights, either plain or in oneDNN's blocked layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._product(inputs, self.weight, self.bias, "none", [], "")
        return outputs


class RoundedLinear(nn.Module):
    """Rounds as the int8 kernel does, but computes in float32. It is the kernel's reference, and saves no time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._balance = find_balance(weight) or Balance(torch.zeros_like(weight[0]), torch.ones_like(weight[0]))
        rounded = torch.mul(*round_weights(self._balance.apply(weight))).flatten(-2)
        self._product = build_linear(rounded, bias, "float32")

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._product(torch.mul(*round_inputs(inputs * self._balance.gains)).flatten(-2))
        return outputs + inputs @ self._balance.centres[:, None]


def weight_dtype(weight: Tensor, precision: str) -> torch.dtype:
    """The type in which a CPU stores this matrix. One with a weight too large for float16 stays in float32."""
    if precision in ("int8", "int4"):
        return torch.int8 if precision == "int8" else INT4
    if precision == "float32" or max(abs(float(bound)) for bound in weight.aminmax()) > FLOAT16_MAX:
        return torch.float32
    return torch.float16


def automatic_precision(device: torch.device) -> str:
    """Before Ampere (sm80), torch has no fused attention kernel for bfloat16."""
    return "bfloat16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def activation_dtype(precision: str, device: torch.device) -> torch.dtype:
    precision = automatic_precision(device) if precision == "auto" else precision
    if precision == "bfloat16":
        return torch.bfloat16
    return torch.float16 if precision == "float16" and device.type == "cuda" else torch.float32


def build_linear(weight: Tensor, bias: Tensor | None, precision: str) -> nn.Module:
    """The fastest product at this precision. `weight` is [outputs, inputs], already in the activations' dtype."""
    if weight.device.type == "cpu" and weight.dtype == torch.float32:
        dtype = weight_dtype(weight, precision)
        if dtype == torch.int8:
            return RoundedLinear(weight, bias)
        if dtype == torch.float16 and torch.backends.quantized.engine in ("x86", "fbgemm"):
            return HalfWeightLinear(weight, bias)
        if torch.backends.mkldnn.is_available():
            return OneDnnLinear(torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear
