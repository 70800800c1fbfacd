import json

import pytest
from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from model.checkpoint import Checkpoint
from model.errors import ModelError, PromptError
from model.vocabulary import Vocabulary
from tests.checkpoints import GPT2, SMOL, sentencepiece_tokenizer
from tests.scripted import END, SIZE, TEXTLESS, id_of, only, write_vocabulary

TEXT = " the catalog, café 北京 😀\n\t  sunflower"


def load(folder):
    return Vocabulary(Checkpoint(str(folder)))


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_byte_level_tokens_have_their_exact_bytes(model):
    vocabulary = load(model)
    assert b"".join(vocabulary.token_bytes[token] for token in vocabulary.encode(TEXT)) == TEXT.encode()
    decoded = vocabulary.tokenizer.decode_batch([[token] for token in range(vocabulary.size)])
    assert [vocabulary.decode([token]) for token in range(vocabulary.size)] == decoded


def test_sentencepiece_tokens_keep_their_space_and_their_fallback_bytes(tmp_path):
    write_vocabulary(tmp_path)
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    vocabulary = load(tmp_path)
    assert b"".join(vocabulary.token_bytes[token] for token in vocabulary.encode(TEXT)) == TEXT.encode()
    assert vocabulary.token_bytes[:3] == [b"", b"", b"\x00"]


def test_logits_may_be_wider_or_narrower_than_the_tokenizer(tmp_path):
    write_vocabulary(tmp_path, vocab_size=SIZE + 2)
    assert load(tmp_path).token_bytes[SIZE:] == [None, None]
    write_vocabulary(tmp_path, vocab_size=id_of("b"))
    assert len(load(tmp_path).token_bytes) == id_of("b")
    with pytest.raises(PromptError, match="'b', a token that the tokenizer has and the model does not"):
        load(tmp_path).encode("ab")


def test_a_decoder_whose_bytes_are_unknown_is_refused(tmp_path):
    write_vocabulary(tmp_path)
    tokenizer = sentencepiece_tokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ModelError, match="the decoder WordPiece"):
        load(tmp_path)


def added(name, special):
    return {"content": name, "special": special, "lstrip": False, "rstrip": False, "normalized": False}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {SIZE + 1: added("<b>", False), SIZE: added("<a>", True)}}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>"], "pad_token": "<a>"}},
        {"tokenizer_config": {"added_tokens_decoder": {SIZE: added("<a>", False)}, "eos_token": "<a>"}},
        {"added_tokens": {"<b>": SIZE, "<a>": SIZE + 1}, "special_tokens_map": {"sep_token": added("<a>", True)}},
    ],
    ids=["numbered", "named", "special by its role", "the older files"],
)
def test_tokens_added_outside_tokenizer_json_are_transformers(tmp_path, files):
    write_vocabulary(tmp_path, vocab_size=SIZE + 2)
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    vocabulary, reference = load(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = vocabulary.encode("x<a>y<b>z")
    assert max(ids) >= SIZE
    assert ids == reference.encode("x<a>y<b>z")
    assert vocabulary.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_malformed_added_tokens_are_refused(tmp_path):
    write_vocabulary(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"7": {"text": "<a>"}}}))
    with pytest.raises(ModelError, match=r"tokenizer_config\.json are malformed"):
        load(tmp_path)


@pytest.mark.parametrize("settings", [{"eos_token": "<pad>"}, {"eot_token": added("<pad>", True)}], ids=str)
def test_a_reply_ends_at_an_end_of_turn_token_that_only_the_tokenizer_names(tmp_path, stage, settings):
    write_vocabulary(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load(tmp_path).end_token_ids == (END, TEXTLESS)
    turns = stage(lambda tokens: only({TEXTLESS if len(tokens) == 3 else id_of(" dog"): 10}), tmp_path)
    (choice,) = turns.generate(max_tokens=9)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" dog dog", "stop")
