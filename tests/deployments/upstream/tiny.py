"""A model whose logits depend on the last token only, as a script and as a GGUF file for a real llama-server."""

import json
import shutil
import sys
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from subprocess import DEVNULL, Popen
from urllib.request import urlopen

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from model.vocabulary import _byte_level_table
from tests.servers import free_port, wait_for

LLAMA_SERVER = shutil.which("llama-server", path=Path(sys.prefix, "llama/bin")) or shutil.which("llama-server")
needs_llama_server = pytest.mark.skipif(not LLAMA_SERVER, reason="`make setup` fetches llama-server")

WORDS = [" blue", " moon", " river", " cat", "alog", " dog", " sun", "flower", " ada", "@post", ".org", " la", " di"]
CARD = [" 5500", " 0055", " 5555", " 5559"]
WORDS += CARD
FILLERS = [" q" + "".join(letters) for letters in islice(product("bcdfghjklmnpvwxz", repeat=3), 3300)]
# With these two, the first three bytes of a giraffe can be spelt as two tokens in two ways.
PARTS = [b"\xf0\x9f", b"\x9f\xa6"]
SPELLINGS = [b"", b"", *(bytes([byte]) for byte in range(256)), *PARTS, *(each.encode() for each in WORDS + FILLERS)]
START, END, SIZE, CONTEXT, WIDTH = 0, 1, len(SPELLINGS), 1024, 64
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}{% endfor %}"


def id_of(text):
    return END if text is None else SPELLINGS.index(text if isinstance(text, bytes) else text.encode())


def chain(*tokens):
    return {before: {after: 1} for before, after in zip(tokens, tokens[1:], strict=False)}  # noqa: RUF007


FILLER_IDS = list(range(id_of(FILLERS[0]), SIZE))
# After each token, the probabilities of the next. A prompt's last letter picks the story. None is the end.
NEXT = {
    **chain("A", " blue"),
    " blue": {" moon": 0.9, " river": 0.1},
    "B": {" cat": 0.28, " dog": 0.26, " river": 0.24, " moon": 0.22},
    **{word: {".": 1} for word in (" moon", " river", " cat", " dog", ".org", "alog")},
    **chain("C", b"\xe5", b"\x8c", b"\x97", b"\xf0\x9f", b"\xa6", b"\x92", " sun", "flower", ".", None),
    **chain("D", " ada", "@post", ".org"),
    "E": {" la": 0.6, " di": 0.4},
    " la": {" di": 0.6, " la": 0.4},
    " di": {" la": 0.6, " di": 0.4},
    "F": {filler: 0.999**rank / 900 for rank, filler in enumerate(FILLERS[:2100])},
    **chain("G", b"\xb5", " dog"),  # not valid UTF-8
    **chain("H", *CARD, "."),
}
STATES = {id_of(token): state for state, token in enumerate(NEXT, 1)}
TABLE = np.random.default_rng(0).uniform(-22, -20, (WIDTH, SIZE)).astype(np.float32)
TABLE[:, list(map(id_of, " \t\r\n"))] -= 5  # Under a grammar, it would otherwise pad for ever.
TABLE[0, [END, id_of('"'), id_of("}")]] = 0, -1, -2
for _token, _shares in NEXT.items():
    TABLE[STATES[id_of(_token)], list(map(id_of, _shares))] = np.log(list(_shares.values()))


def script(tokens):
    return TABLE[STATES.get(tokens[-1], 0)]


def names(spellings):
    name_of = {byte: name for name, byte in _byte_level_table().items()}
    return ["<s>", "</s>", *("".join(name_of[bytes([byte])] for byte in each) for each in spellings[2:])]


def swapped():
    """The vocabulary with two words changed round."""
    moon, river, spellings = id_of(" moon"), id_of(" river"), list(SPELLINGS)
    spellings[moon], spellings[river] = spellings[river], spellings[moon]
    return spellings


def write_folder(folder, spellings=SPELLINGS, **config):
    """Everything but weights."""
    tokenizer = Tokenizer(models.BPE({name: id_ for id_, name in enumerate(names(spellings))}, []))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"model_type": "gpt2", "vocab_size": SIZE, "n_positions": CONTEXT, "n_embd": 8, "n_head": 1, "n_layer": 1}
    (folder / "config.json").write_text(json.dumps(sizes | {"bos_token_id": START, "eos_token_id": END} | config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def write_gguf(path, spellings=SPELLINGS):
    """A Llama whose one layer adds nothing. A token's embedding names its row of the table, which is the head."""
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(CONTEXT)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(WIDTH)
    out.add_block_count(1)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-9)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(names(spellings))
    out.add_token_types([gguf.TokenType.NORMAL if each else gguf.TokenType.CONTROL for each in spellings])
    out.add_token_merges(["l a"])
    out.add_bos_token_id(START)
    out.add_eos_token_id(END)
    tensors = {"token_embd": np.eye(WIDTH)[[STATES.get(id_, 0) for id_ in range(SIZE)]], "output": TABLE.T / WIDTH**0.5}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(WIDTH))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = np.zeros((WIDTH, WIDTH))
    for name, tensor in tensors.items():
        out.add_tensor(f"{name}.weight", np.ascontiguousarray(tensor, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


class Llama:
    """A real llama-server, whose flags set sampling that Bridle must override."""

    def __init__(self, model, *flags):
        self.port, self._model, self._flags = free_port(), model, flags
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, model=None):
        flags = ["-m", model or self._model, "--port", self.port, "-t", 1, "-np", 4, "-c", 4 * CONTEXT, *self._flags]
        flags += ["--repeat-penalty", 3, "--presence-penalty", 2, "--top-k", 1, "--mirostat", 2]
        self._process = Popen([LLAMA_SERVER, *map(str, flags)], stdout=DEVNULL, stderr=DEVNULL)
        wait_for(self._is_ready, pause=0.02)
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()

    def _is_ready(self):
        assert self._process.poll() is None, "llama-server ended"
        with suppress(OSError), urlopen(f"{self.url}/health"):
            return True
        return False
