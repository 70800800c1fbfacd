import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.weights import load_network
from model.torch_backend.attention import attend_causally
from model.vocabulary import Vocabulary

AWKWARD = " a  b .\n\n\t, 's x\u0301é 🙂𝄞 中\u200d\u00a0\u2028▁Ġ[UNK]<0x41> \n "

# A folder of format version 1, but for the weights' values. People have such folders: never edit this.
FORMAT_1_FILES = {
    "config.json": """{
        "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 3, "max_position_embeddings": 8,
        "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 4, "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
        "tie_word_embeddings": false, "bos_token_id": null, "eos_token_id": null, "dtype": "float32",
        "bridle": {"format_version": 1, "sliding_context": true}}""",
    "tokenizer.json": r"""{
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[\\s\\S]"}, "behavior": "Isolated", "invert": false},
        "post_processor": null, "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "vocab": {"\n": 0, " ": 1, "a": 2}, "unk_token": "<unk>"}}""",
    "tokenizer_config.json": """{
        "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false,
        "model_input_names": ["input_ids", "attention_mask"]}""",
}
FORMAT_1_TENSORS = {
    "lm_head.weight": (3, 8),
    "model.embed_tokens.weight": (3, 8),
    "model.norm.weight": (8,),
    "model.layers.0.input_layernorm.weight": (8,),
    "model.layers.0.post_attention_layernorm.weight": (8,),
    "model.layers.0.self_attn.q_proj.weight": (8, 8),
    "model.layers.0.self_attn.k_proj.weight": (8, 8),
    "model.layers.0.self_attn.v_proj.weight": (8, 8),
    "model.layers.0.self_attn.o_proj.weight": (8, 8),
    "model.layers.0.self_attn.q_norm.weight": (4,),
    "model.layers.0.self_attn.k_norm.weight": (4,),
    "model.layers.0.mlp.gate_proj.weight": (32, 8),
    "model.layers.0.mlp.up_proj.weight": (32, 8),
    "model.layers.0.mlp.down_proj.weight": (8, 32),
}


def logits_of(network, tokens):
    return network.head(network(tokens, torch.arange(tokens.shape[1]), attend_causally))


def load(folder):
    return load_network(Checkpoint(str(folder)), "float32", torch.device("cpu"))


@pytest.fixture
def format_1_folder(tmp_path):
    for name, content in FORMAT_1_FILES.items():
        (tmp_path / name).write_text(content)
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in FORMAT_1_TENSORS.items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def test_server_and_transformers_rebuild_the_trained_network(train, tmp_path):
    run = train(tmp_path, steps=10, layers=2)
    tokens = torch.tensor(run.corpus.tokens[:32].tolist()).view(2, 16)
    trained = logits_of(run.learner.network, tokens)
    reference, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reference(tokens).logits, trained)
    torch.testing.assert_close(logits_of(load(tmp_path), tokens), trained)
    assert Checkpoint(str(tmp_path)).architecture == run.learner.network.architecture
    assert run.learner.network.architecture.slides


def test_every_character_is_one_token_and_comes_back(train, tmp_path):
    (tmp_path / "awkward.txt").write_text(AWKWARD * 10, "utf-8")
    train(tmp_path, corpus=tmp_path / "awkward.txt", steps=1)
    ids = [sorted(set(AWKWARD)).index(character) for character in AWKWARD]

    vocabulary, tokenizer = Vocabulary(Checkpoint(str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)
    assert vocabulary.encode(AWKWARD) == tokenizer(AWKWARD).input_ids == ids
    assert vocabulary.decode(ids) == tokenizer.decode(ids) == AWKWARD
    assert vocabulary.size == len(tokenizer) == len(set(AWKWARD))
    assert (vocabulary.start_token_ids, vocabulary.end_token_ids, tokenizer.all_special_ids) == ((), (), [])


def test_format_1_folder_still_opens(format_1_folder):
    checkpoint = Checkpoint(str(format_1_folder))
    assert checkpoint.architecture.slides
    tokens = torch.tensor([Vocabulary(checkpoint).encode("a a\n")])
    assert tokens.tolist() == [[2, 1, 2, 0]]
    expected = AutoModelForCausalLM.from_pretrained(format_1_folder)(tokens).logits
    torch.testing.assert_close(logits_of(load(format_1_folder), tokens), expected, atol=1e-4, rtol=1e-4)


def test_training_writes_format_1(train, tmp_path):
    (tmp_path / "text.txt").write_text("a a\n" * 50)
    train(tmp_path, corpus=tmp_path / "text.txt", steps=1, width=8, context=8)
    for name, content in FORMAT_1_FILES.items():
        assert json.loads((tmp_path / name).read_text()) == json.loads(content)
    assert {
        name: tensor.shape for name, tensor in load_file(tmp_path / "model.safetensors").items()
    } == FORMAT_1_TENSORS


def test_later_format_asks_for_an_upgrade(format_1_folder):
    config = json.loads(FORMAT_1_FILES["config.json"]) | {"bridle": {"format_version": 99}}
    (format_1_folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"format version 99.*upgrade Bridle"):
        load(format_1_folder)
