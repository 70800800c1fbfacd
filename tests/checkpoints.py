"""Small random checkpoints, written by transformers."""

import json
import random
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"

TEXT = "the quick brown fox jumps over the lazy dog, and the sunflower by the blue moon river 北京 café"
LLAMA_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
GPT2_SIZES = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 512}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 64}
OWN_FAMILIES = {
    "llama": {},
    "llama, tied and sharded": {"tie_word_embeddings": True, "shard_size": "40KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "linear rope": rope("linear", factor=4.0),
    "dynamic rope": rope("dynamic", factor=4.0),
    "llama3 rope": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "yarn rope": rope("yarn", factor=8.0, **SHORT),
    "tuned yarn rope": rope("yarn", factor=8.0, beta_fast=8.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **SHORT),
    "mistral": {"model_type": "mistral", "sliding_window": 21},
    "qwen2": {"model_type": "qwen2"},
    "qwen2, partly sliding": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "gpt2": {"model_type": "gpt2"},
    "gpt2, untied": {"model_type": "gpt2", "tie_word_embeddings": False, "n_inner": 64, "activation_function": "gelu"},
}

WINDOW = {"sliding_window": 21}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
UNTIED = {"tie_word_embeddings": False}  # A small random network with a tied head repeats its last token.
TRANSFORMERS_FAMILIES = {
    "gemma 3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 5, **ALTERNATING, **UNTIED},
    "gemma 3, multimodal": {"model_type": "gemma3", "query_pre_attn_scalar": 5, **ALTERNATING, **UNTIED},
    "phi-3": {"model_type": "phi3", "partial_rotary_factor": 0.5, **WINDOW},
    "olmo 2": {"model_type": "olmo2"},
    "granite": {"model_type": "granite", "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 2},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0], **ALTERNATING, **UNTIED},
    "qwen3-moe": {"model_type": "qwen3_moe", "moe_intermediate_size": 32, **EXPERTS},
    "mixtral": {"model_type": "mixtral", **EXPERTS, **WINDOW},
    "gemma 2": {"model_type": "gemma2", "attn_logit_softcapping": 0.3, **ALTERNATING, **UNTIED},
    "gpt-oss": {"model_type": "gpt_oss", **rope("default"), **EXPERTS, **ALTERNATING},
}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    trainer.show_progress = False
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def sentencepiece_tokenizer():
    pieces = ["▁", "▁the", "▁cat", "c", "at", "a", "t", "alog", "▁sun", "flower", "é", "北", "▁▁"]
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scored = [(name, -1.0 if name in pieces else -20.0) for name in names]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=0, byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def word_tokenizer():
    """Every token is a whole made-up word, so that any tokens that a random network writes are a phrase."""
    rng = random.Random(0)
    names = ["<s>", "</s>", *("▁" + "".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(298))]
    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, "<s>"))
    tokenizer.add_special_tokens(names[:2])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def make_config(model_type, **settings):
    if model_type == "gemma3":
        text, vision = make_config("gemma3_text", **settings), VISION_SIZES | {"image_size": 28, "patch_size": 14}
        tied = text.tie_word_embeddings
        return AutoConfig.for_model(
            "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=tied
        )
    sizes = GPT2_SIZES if model_type == "gpt2" else LLAMA_SIZES
    defaults = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.2}
    return AutoConfig.for_model(model_type, **sizes | defaults | settings)


def write_checkpoint(folder, model_type="llama", tokenizer=None, shard_size="1GB", **settings):
    """Returns transformers' copy of the model. Norms and biases are random too, so that each one matters."""
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(make_config(model_type, **settings)).eval()
    with torch.no_grad():
        for parameter in reference.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    reference.save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    return reference


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
