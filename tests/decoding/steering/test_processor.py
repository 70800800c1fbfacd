import random

import pytest
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from decoding import BlocklistProcessor
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist
from model.checkpoint import Checkpoint
from model.vocabulary import Vocabulary
from tests import rule
from tests.checkpoints import SMOL, byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint

PHRASES = ["the cat", "sunflower", "北", "at*"]
PROMPTS = ["the", "a catalog of the sun"]


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def pair(request, tmp_path_factory):
    tokenizer = request.param()
    model = write_checkpoint(tmp_path_factory.mktemp("processor"), tokenizer=tokenizer)
    return model, PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<s>", padding_side="left"
    )


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS])
@pytest.mark.parametrize("mode", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}])
def test_no_generation_holds_a_blocked_phrase(pair, mode, prompts):
    model, tokenizer = pair
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, return_token_type_ids=False)
    wanted = tokenizer(" ".join(["cat", *PHRASES]).replace("*", "") * 3, add_special_tokens=False).input_ids

    def insist(ids, scores):
        return scores + 30 * torch.eye(scores.shape[1])[wanted[ids.shape[1] - inputs.input_ids.shape[1]]]

    def blocked(*processors):
        torch.manual_seed(0)
        output = model.generate(**inputs, **mode, max_new_tokens=16, logits_processor=[insist, *processors])
        texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [rule.is_blocked(text, PHRASES) for text in texts]

    processor = BlocklistProcessor(tokenizer, PHRASES)
    assert all(blocked())
    assert blocked(processor) == blocked(processor) == [False] * len(prompts)


def test_it_reads_a_real_vocabulary_as_the_server_does_and_a_prompt_can_begin_a_phrase():
    checkpoint = Checkpoint(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    processor = BlocklistProcessor(tokenizer, ["new york"], [7])
    assert processor._lexicon.token_bytes == Vocabulary(checkpoint).token_bytes
    scores = processor(tokenizer(["in New", "in Old"], return_tensors="pt").input_ids, torch.zeros(2, len(tokenizer)))
    assert scores[:, [7, *tokenizer(" York").input_ids]].isneginf().tolist() == [[True, True], [True, False]]


def test_it_knows_the_prompts_end_when_a_call_goes_back_or_a_new_one_has_the_next_length():
    tokenizer = AutoTokenizer.from_pretrained(Checkpoint(SMOL).folder)
    processor = BlocklistProcessor(tokenizer, ["🦒", "Paris"], torch.tensor([7]))

    def is_masked(ids, token):
        return bool(processor(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))[0, token].isneginf())

    prompt, (*start, last) = tokenizer.encode("a b"), tokenizer.encode("🦒")
    for count in range(len(start) + 1):
        is_masked(prompt + start[:count], last)
    is_masked([*prompt, *start, 9], last)
    assert is_masked(prompt + start, last)
    assert is_masked(tokenizer.encode(" a" * (len(prompt + start) - 1) + " city<|im_end|>"), *tokenizer.encode("Paris"))


@pytest.fixture(scope="module")
def with_forms():
    tokenizer = AutoTokenizer.from_pretrained(Checkpoint(SMOL).folder)
    return tokenizer, BlocklistProcessor(tokenizer, ["Walmart", "New York", "apple", "C++", "star wars*"])


@pytest.mark.parametrize(
    ("text", "token", "is_masked"),
    [
        ("at Wal-", "Mart", True),
        ("at **Wal**", "mart", True),
        ("at W a l m a r", " t", True),
        ("#Walmar", "ter", True),
        ("in NewY", "ork", True),
        ("in New\\nY", "ork", True),
        ("at Walmar\\u007", "4", True),
        ("two", " apples", True),
        ("an \u0430pp", "le", True),
        ("Star-w", "arse", True),
        ("at Wal-", "Mar", False),
        ("in New", " Jersey", False),
        ("a pine", "apple", False),
    ],
)
def test_a_phrases_other_forms_are_masked_and_nothing_else(with_forms, text, token, is_masked):
    tokenizer, processor = with_forms
    (id_,) = tokenizer.encode(token)
    ids = [2, *tokenizer.encode(text)]
    processor(torch.tensor([[0]]), torch.zeros(1, len(tokenizer)))
    for count in range(1, len(ids) + 1):
        scores = processor(torch.tensor([ids[:count]]), torch.zeros(1, len(tokenizer)))
    assert scores[0, id_].isneginf() == is_masked


def test_the_mask_equals_a_search_of_every_token(pair):
    _, tokenizer = pair
    phrases, rng = ["the cat", "sunflower", "北", "at*", "log", "*low"], random.Random(0)
    processor, search = BlocklistProcessor(tokenizer, phrases), ListSearch(Blocklist.of(phrases, match="forms"), False)
    spellings = [each.decode(errors="replace") for each in processor._lexicon.token_bytes]
    for _ in range(25):
        lead = "".join(rng.choices(["the", " ", "-", "*", "ca", "c", "sun", "Sun", "flowe", "#", "l", "o", "\\"], k=3))
        ids = tokenizer.encode(f"x {lead}", add_special_tokens=False)
        processor._seen.clear()
        masked = processor(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))[0].isneginf().tolist()
        lead = processor._bytes(ids).decode()
        assert masked == [any(span.is_match for span in search.scan(each, 0, lead)) for each in spellings], lead


def test_with_no_token_left_the_text_ends(pair):
    _, tokenizer = pair
    scores = torch.full((1, 300), -torch.inf).index_fill(1, torch.tensor([9]), 0)
    assert BlocklistProcessor(tokenizer, token_ids=[9])(torch.tensor([[5]]), scores).argmax() == tokenizer.eos_token_id


def test_with_no_token_left_and_the_end_token_blocked_it_fails(pair):
    _, tokenizer = pair
    processor = BlocklistProcessor(tokenizer, token_ids=[tokenizer.eos_token_id])
    with pytest.raises(ValueError, match="every token is blocked"):
        processor(torch.tensor([[5]]), torch.full((1, 300), -torch.inf))


@pytest.mark.parametrize(
    ("arguments", "cause"), [(("Paris",), "not one text"), ((["*"],), "holds no phrase"), (([], [999]), "out of range")]
)
def test_a_mistake_names_its_cause(pair, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        BlocklistProcessor(pair[1], *arguments)
