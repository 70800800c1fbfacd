"""Letters of other scripts that look like ASCII letters, from Unicode's confusables data."""

from functools import cache


def without_lookalikes(text: str) -> str:
    """Keeps the text's length."""
    return text if text.isascii() else text.translate(_table())


@cache
def _table() -> dict[int, str]:
    from confusable_homoglyphs.confusables import confusables_data  # Here, since importing it loads its data.

    table = {}
    for name, twins in confusables_data.items():
        character = name.strip("\u200e")  # The data wraps right-to-left letters in direction marks.
        # ASCII is left alone, since the data also takes `m` for `rn` and `I` for `l`.
        if len(character) == 1 and character.isalpha() and not character.isascii():
            for letter in (twin["c"] for twin in twins):
                if len(letter) == 1 and letter.isascii() and letter.isalpha():
                    table[ord(character)] = "I" if letter == "l" and character.isupper() else letter
    return table
