"""What Python hands to the kernels. layout.h declares the same structures, field for field."""

from ctypes import POINTER, Structure, c_double, c_float, c_int32, c_uint64, c_void_p

import torch

from model.kernels.rounding import INT4
from model.survey import RANKED_LEADERS

PANEL = 16
STRIP = 2 * PANEL
MOST_LISTED = 1024

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, INT4: 4}
ACTIVATIONS = {"silu": 1, "swish": 1, "gelu": 2, "gelu_new": 3, "gelu_pytorch_tanh": 3, "relu": 4}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels bias centres gains squares"),
        *_fields(c_int32, "format inputs outputs is_gated"),
    )


class Norm(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("epsilon", c_float))


class Table(Structure):
    _fields_ = (("rows", c_void_p), ("format", c_int32))


class Layer(Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm query_norm key_norm mlp_norm"),
        *_fields(Matrix, "qkv output up down"),
        ("window", c_int32),
    )


class Network(Structure):
    _fields_ = (
        *_fields(Table, "embedding position_embedding"),
        ("layers", POINTER(Layer)),
        ("norm", Norm),
        ("head", Matrix),
        ("frequencies", c_void_p),
        *_fields(c_float, "rotary_gain dynamic_factor"),
        *_fields(c_int32, "trained_length activation layer_count width heads kv_heads head_size"),
        ("cache", c_void_p),
        ("cache_format", c_int32),
    )


class Step(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens pages page_copies kept hidden logits"),
        *_fields(c_int32, "token_count copy_count kept_count"),
    )


class Survey(Structure):
    _fields_ = (
        *_fields(c_int32, "row likeliest"),
        ("temperature", c_float),
        ("key", c_uint64),
        *_fields(c_int32, "ranks_leaders count ranked"),
        *_fields(c_float, "peak floor most_speed"),
        ("weight", c_double),
        ("heavier", c_double * (2 * RANKED_LEADERS)),
        ("leaders", c_int32 * RANKED_LEADERS),
        ("ids", c_int32 * MOST_LISTED),
    )
