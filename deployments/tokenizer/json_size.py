"""Bounds what JSON texts may hold before they are parsed, since each value costs far more than its few bytes."""

from deployments.tokenizer.errors import ApiError

MOST_VALUES = 300_000
MOST_STRINGS = 100_000
MOST_CONTAINERS = 20_000


def check_json_size(*texts: str, name: str = "the body") -> None:
    def check(count: int, most: int, what: str) -> None:
        if count > most:
            raise ApiError(413, f"{name} has more than {most:,} {what}; send less", code="body_too_large")

    if sum(map(len, texts)) <= MOST_CONTAINERS:
        return
    plain = [text.replace("\\\\", "").replace('\\"', "") for text in texts]
    check(sum(text.count('"') for text in plain) // 2, MOST_STRINGS, "strings and keys")
    between_strings = "".join(piece for text in plain for piece in text.split('"')[::2])
    check(between_strings.count("[") + between_strings.count("{"), MOST_CONTAINERS, "lists and objects")
    check(between_strings.count(",") + 1, MOST_VALUES, "values")
