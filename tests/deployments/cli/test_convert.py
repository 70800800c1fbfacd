import json
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from deployments.cli.main import main
from model.checkpoint import Checkpoint
from model.networks.weights import load_network
from model.torch_backend.attention import attend_causally
from model.vocabulary import Vocabulary

CHARACTERS = "ba \nzé🙂"  # not sorted: the ids must stay the model's own
TEXT = "a bé\n🙂za"
LAYERS, HEADS, WIDTH, CONTEXT = 2, 4, 16, 8

# The config of a converted folder of format version 1. People have such folders: never edit this.
FORMAT_1_CONFIG = """{
    "model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 7, "n_positions": 8, "n_layer": 2,
    "n_embd": 16, "n_inner": 64, "n_head": 4, "activation_function": "gelu", "layer_norm_epsilon": 1e-05,
    "tie_word_embeddings": true, "bos_token_id": null, "eos_token_id": null, "dtype": "float32",
    "bridle": {"format_version": 1, "sliding_context": true}}"""


def state_dict(bias=False, tied=True):
    """Random weights under nanoGPT's names."""
    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (3 * WIDTH, WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (4 * WIDTH, WIDTH),
        "mlp.c_proj": (WIDTH, 4 * WIDTH),
    }
    modules = {f"h.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    modules["ln_f"] = (WIDTH,)
    shapes = {"wte.weight": (len(CHARACTERS), WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    shapes |= {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items() if bias}
    generator = torch.Generator().manual_seed(0)
    state = {f"transformer.{name}": torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
    embedding = state["transformer.wte.weight"]
    return state | {"lm_head.weight": embedding if tied else embedding.flip(0)}


def plain_logits(state, tokens, activation=F.gelu):
    """GPT-2's arithmetic, straight from the state dict."""

    def parameters(name):
        return state[f"transformer.{name}.weight"], state.get(f"transformer.{name}.bias")

    def norm(name, hidden):
        return F.layer_norm(hidden, (WIDTH,), *parameters(name), 1e-5)

    hidden = state["transformer.wte.weight"][tokens] + state["transformer.wpe.weight"][: len(tokens)]
    future = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        qkv = F.linear(norm(f"{block}.ln_1", hidden), *parameters(f"{block}.attn.c_attn"))
        heads = zip(*(part.chunk(HEADS, -1) for part in qkv.chunk(3, -1)), strict=True)
        mixed = torch.cat([(q @ k.T / (WIDTH // HEADS) ** 0.5 + future).softmax(-1) @ v for q, k, v in heads], -1)
        hidden = hidden + F.linear(mixed, *parameters(f"{block}.attn.c_proj"))
        inner = activation(F.linear(norm(f"{block}.ln_2", hidden), *parameters(f"{block}.mlp.c_fc")))
        hidden = hidden + F.linear(inner, *parameters(f"{block}.mlp.c_proj"))
    return norm("ln_f", hidden) @ state["lm_head.weight"].T


def checkpoint_of(state, prefix=""):
    """What nanoGPT's training loop saves."""
    return {
        "model": {prefix + name: tensor for name, tensor in state.items()},
        "optimizer": torch.optim.AdamW([torch.zeros(1)]).state_dict(),
        "model_args": {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": CONTEXT, "dropout": 0.2},
        "iter_num": 2000,
        "best_val_loss": torch.tensor(1.9),
        "config": {"dataset": "shakespeare_char", "compile": bool(prefix)},
    }


def meta_of(characters):
    itos = dict(enumerate(characters))
    return {"vocab_size": len(itos), "itos": itos, "stoi": {character: token for token, character in itos.items()}}


def assert_same_model(folder, state, activation=F.gelu):
    ids = [CHARACTERS.index(character) for character in TEXT]
    expected, tokens = plain_logits(state, ids, activation)[None], torch.tensor([ids])
    checkpoint = Checkpoint(str(folder))
    network = load_network(checkpoint, "float32", torch.device("cpu"))
    served = network.head(network(tokens, torch.arange(len(ids)), attend_causally))
    reference, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(reference(tokens).logits, expected, atol=1e-4, rtol=0)
    assert Vocabulary(checkpoint).encode(TEXT) == AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == ids
    assert (checkpoint.architecture.slides, checkpoint.architecture.context_length) == (True, CONTEXT)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def convert(*flags, checkpoint=None, characters=None, name="meta.pkl"):
        if isinstance(checkpoint, bytes):
            (tmp_path / "ckpt.pt").write_bytes(checkpoint)
        else:
            torch.save(checkpoint_of(state_dict()) if checkpoint is None else checkpoint, tmp_path / "ckpt.pt")
        characters = meta_of(CHARACTERS) if characters is None else characters
        (tmp_path / name).write_bytes(
            pickle.dumps(characters) if name == "meta.pkl" else json.dumps(characters).encode()
        )
        return main(["convert", str(tmp_path / "ckpt.pt"), str(tmp_path / name), "--out", str(out), *flags])

    return convert


@pytest.fixture
def refusal(convert, out, capsys):
    def refusal(*flags, **files):
        assert convert(*flags, **files) == 2
        assert not out.exists()
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    ("bias", "tied", "prefix"), [(False, True, "_orig_mod."), (True, True, ""), (True, False, "module._orig_mod.")]
)
def test_converted_model_gives_the_same_logits(convert, out, capsys, bias, tied, prefix):
    state = state_dict(bias, tied)
    assert convert(checkpoint=checkpoint_of(state, prefix)) == 0
    assert f"bridle serve {out}" in capsys.readouterr().out
    assert_same_model(out, state)


def test_bare_half_precision_state_dict_with_stored_masks(convert, out):
    state = {name: tensor.half() for name, tensor in state_dict().items()}
    masks = {f"transformer.h.{layer}.attn.bias": torch.ones(1, 1, CONTEXT, CONTEXT).tril() for layer in range(LAYERS)}
    assert convert("--heads", str(HEADS), "--activation", "relu", checkpoint=state | masks) == 0
    assert_same_model(out, {name: tensor.float() for name, tensor in state.items()}, F.relu)


@pytest.mark.parametrize(
    "characters",
    [CHARACTERS, list(CHARACTERS), meta_of(CHARACTERS), {"stoi": dict(sorted(meta_of(CHARACTERS)["stoi"].items()))}],
    ids=["string", "list", "itos", "stoi"],
)
def test_characters_come_from_json_too(convert, out, characters):
    assert convert(characters=characters, name="characters.json") == 0
    assert Vocabulary(Checkpoint(str(out))).decode(range(len(CHARACTERS))) == CHARACTERS


def test_format_1_config_is_written_and_opens(convert, out):
    convert()
    assert json.loads((out / "config.json").read_text()) == json.loads(FORMAT_1_CONFIG)
    (out / "config.json").write_text(FORMAT_1_CONFIG)
    assert_same_model(out, state_dict())


def test_code_in_either_file_is_not_run(refusal, tmp_path):
    marker = tmp_path / "code-ran"

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    assert "only running its code" in refusal(checkpoint=checkpoint_of(state_dict()) | {"config": MakesAFolder()})
    assert "only plain data is read" in refusal(characters=meta_of(CHARACTERS) | {"encode": MakesAFolder()})
    assert not marker.exists()
    pickle.loads((tmp_path / "meta.pkl").read_bytes())
    assert marker.exists()  # as it would have, had the conversion used pickle as it comes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"transformer.h.1.ln_2.weight": None}, "lacks the tensor h.1.ln_2.weight"),
        ({"transformer.wpe.weight": None}, "lacks the matrix wpe.weight"),
        ({"transformer.h.0.mlp.gate.weight": torch.ones(2)}, "extra tensor h.0.mlp.gate.weight"),
        ({"transformer.h.0.attn.c_attn.weight": torch.ones(WIDTH, 3 * WIDTH)}, "is [16, 48], not [48, 16]"),
        ({"transformer.ln_f.weight": torch.full((WIDTH,), torch.nan)}, "ln_f.weight holds values that are not finite"),
    ],
)
def test_other_network_is_refused_by_the_tensor_at_fault(refusal, changes, cause):
    state = {name: tensor for name, tensor in (state_dict() | changes).items() if tensor is not None}
    assert cause in refusal(checkpoint=checkpoint_of(state))


@pytest.mark.parametrize(
    ("flags", "files", "cause"),
    [
        ((), {"checkpoint": state_dict()}, "pass --heads"),
        (("--heads", "3"), {"checkpoint": state_dict()}, "cannot be divided among 3 heads"),
        (("--heads", "2"), {}, "trained with 4 heads, not 2"),
        ((), {"checkpoint": b"plain words"}, "is not a PyTorch checkpoint"),
        ((), {"checkpoint": [1, 2]}, "holds neither a state dict"),
        ((), {"characters": meta_of("abc")}, "has 7 tokens, but"),
        ((), {"characters": meta_of("abcdefa")}, "lists 'a' more than once"),
        ((), {"characters": meta_of([*"abcdef", "the"])}, "token 6 as 'the', which is not one character"),
        ((), {"characters": {"itos": {1: "a"}}}, "ids that count up from 0"),
    ],
)
def test_mistake_gets_one_line_that_names_it(refusal, flags, files, cause):
    assert cause in refusal(*flags, **files)


def test_model_is_replaced_only_when_asked(convert, out, capsys):
    convert()
    other = state_dict(bias=True, tied=False)
    assert convert(checkpoint=checkpoint_of(other)) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert_same_model(out, state_dict())
    assert convert("--overwrite", checkpoint=checkpoint_of(other)) == 0
    assert_same_model(out, other)
