"""Small random checkpoints, written by transformers."""

import json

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


def write_checkpoint(folder, model_type="llama", tokenizer=None, shard_size="1GB", **settings):
    """Returns transformers' copy of the model. Norms and biases are random too, so that each one matters."""
    sizes = GPT2_SIZES if model_type == "gpt2" else LLAMA_SIZES
    defaults = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | defaults | settings)).eval()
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
