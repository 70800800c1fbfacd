"""Bounds what a JSON text may hold before it is parsed, since each value costs far more than its few bytes."""

from deployments.tokenizer.errors import ApiError

MOST_VALUES = 300_000
MOST_STRINGS = 100_000
MOST_CONTAINERS = 20_000


def check_json_size(text: str, name: str = "the body") -> None:
    def check(count: int, most: int, what: str) -> None:
        if count > most:
            raise ApiError(413, f"{name} has more than {most:,} {what}; send less", code="body_too_large")

    if len(text) <= MOST_CONTAINERS:
        return
    text = text.replace("\\\\", "").replace('\\"', "")
    check(text.count('"') // 2, MOST_STRINGS, "strings and keys")
    between_strings = "".join(text.split('"')[::2])
    check(between_strings.count("[") + between_strings.count("{"), MOST_CONTAINERS, "lists and objects")
    check(between_strings.count(",") + 1, MOST_VALUES, "values")
