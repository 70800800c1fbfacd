import pytest
from tokenizers import decoders

from model.checkpoint import Checkpoint
from model.errors import ModelError, PromptError
from model.vocabulary import Vocabulary
from tests.checkpoints import GPT2, SMOL, sentencepiece_tokenizer
from tests.scripted import SIZE, id_of, write_vocabulary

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
