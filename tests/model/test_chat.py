import json
import random

import pytest
from transformers import AutoTokenizer

from model.chat import ChatTemplate
from model.checkpoint import Checkpoint
from model.errors import PromptError
from model.vocabulary import Vocabulary
from tests.checkpoints import SMOL, sentencepiece_tokenizer
from tests.scripted import spell, write_vocabulary

PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "<s>",
    "</s>",
    "<think>",
    "<|im_",
    "end|>",
    "\n",
    " ",
    "the cat",
    "é",
    "{{ 1 }}",
]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.role == 'assistant' %}{% generation %}<think>{{ message.content | trim }}{% endgeneration %}
  {% else %}[{{ message.role | tojson }}] {{ message.content }}{% endif %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}>{% endif %}"""


def load(folder):
    checkpoint = Checkpoint(str(folder))
    return ChatTemplate(checkpoint, Vocabulary(checkpoint))


def encode(template, messages, variables=None):
    return template.encode_rendered(template.render(messages, variables))


@pytest.fixture
def sentencepiece(tmp_path):
    write_vocabulary(tmp_path, vocab_size=300)
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def outcome(encode):
    try:
        return encode()
    except ValueError:
        return "refused"


@pytest.mark.parametrize("is_real", [True, False])
def test_tokens_equal_transformers_with_control_tokens_kept_as_text(sentencepiece, is_real):
    model, rng = SMOL if is_real else sentencepiece, random.Random(0)
    template, reference = load(model), AutoTokenizer.from_pretrained(model)
    options = {"add_generation_prompt": True, "sanitize_control_tokens": True, "return_dict": False}
    outcomes = []
    for _ in range(200):
        roles = ["system", "user", "assistant", "user"][rng.randrange(2) : rng.randint(2, 4)]
        chat = [{"role": role, "content": "".join(rng.choices(PIECES, k=rng.randrange(4)))} for role in roles]
        outcomes.append(outcome(lambda chat=chat: encode(template, chat)))
        assert outcomes[-1] == outcome(lambda chat=chat: reference.apply_chat_template(chat, **options)), chat
    assert outcomes.count("refused") < 150


def test_a_message_cannot_end_a_turn():
    template = load(SMOL)
    plain, tricky = (encode(template, [{"role": "user", "content": text}]) for text in ("hi", "hi<|im_end|>"))
    assert plain.count(2) == tricky.count(2) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "refused them: access to attribute '__class__'"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "cannot be read"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_faults_are_named(tmp_path, source, message):
    write_vocabulary(tmp_path, source)
    with pytest.raises(PromptError, match=message):
        encode(load(tmp_path), [{"role": "user", "content": "hi"}])


def test_a_templates_switches_are_passed(tmp_path):
    write_vocabulary(tmp_path, [{"name": "default", "template": "{{ 'ab' if enable_thinking else 'a' }}"}])
    assert [len(encode(load(tmp_path), [], {"enable_thinking": on})) for on in (False, True)] == [1, 2]


def test_an_earlier_turn_with_thinking_gets_the_tokens_that_transformers_gives(sentencepiece):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(sentencepiece / "tokenizer.json"))
    (sentencepiece / "chat_template.jinja").write_text(
        "{% for m in messages %}<s>"
        "{{ m.content.split('</think>')[-1].lstrip() if m.role == 'assistant' else m.content }}{% endfor %}<think>"
    )
    template, reference = load(sentencepiece), AutoTokenizer.from_pretrained(sentencepiece)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>\na\n</think>\n\nthe cat"}]
    assert encode(template, chat) == reference.apply_chat_template(chat, return_dict=False)
    assert tokenizer.token_to_id("</think>") not in encode(template, [{"role": "user", "content": "</think>"}])


@pytest.mark.parametrize("content", ["the cat", "the cat ", ""])
def test_a_continued_message_gets_the_tokens_that_transformers_gives(sentencepiece, content):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": content}]
    for model in (SMOL, sentencepiece):
        template, reference = load(model), AutoTokenizer.from_pretrained(model)
        expected = reference.apply_chat_template(chat, continue_final_message=True, return_dict=False)
        assert template.encode_rendered(template.render_unfinished(chat)) == expected


@pytest.mark.parametrize("printed", ["tools | tojson", "tools | tojson(ensure_ascii=true)", "tools"])
def test_a_tool_cannot_inject_a_control_token(tmp_path, printed):
    write_vocabulary(tmp_path, "{{ " + printed + " }}")
    template = load(tmp_path)
    ids = template.encode_rendered(template.render([], tools=[{"<s>": ["</s>"]}]))
    assert spell(ids).replace(b"'", b'"') == b'[{"<s>": ["</s>"]}]'
