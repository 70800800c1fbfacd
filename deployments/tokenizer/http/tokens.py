"""`POST /tokenize` and `POST /detokenize`, for finding the ids to block."""

from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.fields import DetokenizeFields, TokenizeFields
from deployments.tokenizer.http.shapes import Detokenized, Tokenized
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.text_limit import TRUNCATION_ADVICE


def tokenize(translator: Translator, fields: TokenizeFields) -> Tokenized:
    translator.check_model(fields.model)
    if sum(given is not None for given in (fields.prompt, fields.content, fields.messages)) != 1:
        raise bad_field("prompt", "send either a prompt or a chat's messages")
    try:
        if fields.messages:
            ids = translator.chat_prompt(fields.messages).ids
        else:
            # Nothing else in this request is costly, so its text may be longer.
            text, limit = fields.prompt or fields.content or "", translator.text_limit * 3 // 2
            ids = translator.prompts([text], fields.add_special_tokens, limit=limit)[0].ids
    except ApiError as error:  # This route cannot truncate.
        raise ApiError(error.status, error.message.removesuffix(TRUNCATION_ADVICE), error.param, error.code) from None
    vocabulary = translator.vocabulary
    names = {token: vocabulary.decode([token]) or str(vocabulary.tokenizer.id_to_token(token)) for token in set(ids)}
    pieces = [names[token] for token in ids]
    return {"tokens": ids, "pieces": pieces, "count": len(ids), "max_model_len": translator.context_length}


def detokenize(translator: Translator, fields: DetokenizeFields) -> Detokenized:
    translator.check_model(fields.model)
    translator.check_ids("tokens", fields.tokens)
    text = translator.vocabulary.decode(fields.tokens)
    return {"prompt": text, "content": text}  # under vLLM's name and under llama.cpp's
