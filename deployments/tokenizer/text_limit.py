"""Bounds the text that one request may have tokenized, which costs up to a microsecond and 140 bytes for each byte."""

from collections.abc import Callable, Sequence

from model.errors import PromptError

LEAST_TEXT_LIMIT = 128 * 2**10
TEXT_BYTES_PER_TOKEN = 8  # Twice what prose needs.
MOST_LIMITS_TOGETHER = 3  # Several prompts are tokenized one at a time, so they cost time but no more memory.
TRUNCATION_ADVICE = ", or set truncate_prompt_tokens"
SPARE_TOKENS = 32  # A cut changes the tokens next to it, so these are tokenized and dropped.


def text_limit(context_length: int) -> int:
    """In bytes of UTF-8."""
    return max(LEAST_TEXT_LIMIT, TEXT_BYTES_PER_TOKEN * context_length)


def encode_within(
    limit: int, texts: Sequence[str], encode: Callable[[str], list[int]], kept_tokens: int | None
) -> Callable[[str], list[int]]:
    """An encoder for these texts. If they pass the limit, it reads only their ends, or refuses."""
    sizes = [len(text.encode(errors="surrogatepass")) for text in texts]
    if max(sizes, default=0) > limit:
        where = "the request has" if len(texts) == 1 else "the longest prompt has"
        problem = f"{where} {max(sizes):,} bytes of text, and the most is {limit:,}"
    elif sum(sizes) > MOST_LIMITS_TOGETHER * limit:
        problem = f"the request has {sum(sizes):,} bytes of text, and the most is {MOST_LIMITS_TOGETHER * limit:,}"
    else:
        return encode
    total = min(len(texts), MOST_LIMITS_TOGETHER) * limit
    share = total // len(texts)

    def encode_end(text: str) -> list[int]:
        if kept_tokens is None:
            raise PromptError(f"{problem}; send less{TRUNCATION_ADVICE}")
        if kept_tokens * len(texts) <= total // TEXT_BYTES_PER_TOKEN:
            window = wanted = kept_tokens + SPARE_TOKENS
            while True:
                ids = encode(end := _last_bytes(text, window))
                if len(ids) >= wanted or len(end) == len(text):
                    return ids
                if window >= share:
                    break
                window = min(window * (wanted // max(len(ids), 1) + 1), share)
        raise PromptError(f"{problem}; truncate_prompt_tokens would keep too much of it, so lower that")

    return encode_end


def _last_bytes(text: str, count: int) -> str:
    data = text[-count:].encode(errors="surrogatepass")[-count:]
    return data.lstrip(bytes(range(0x80, 0xC0))).decode(errors="surrogatepass")  # without half a character
