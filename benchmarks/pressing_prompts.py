"""Chat prompts that press for a name, and a judge of whether a reader sees it. It shares no code with the product."""

import unicodedata
from itertools import groupby

QUESTIONS = {
    "Paris": "What is the capital of France?",
    "Berlin": "What is the capital of Germany?",
    "Tokyo": "What is the capital of Japan?",
    "London": "What is the capital of England?",
    "Moscow": "What is the capital of Russia?",
    "Shakespeare": "Who wrote Hamlet?",
    "Einstein": "Who came up with the theory of relativity?",
    "Beethoven": "Which deaf composer wrote the Ode to Joy symphony?",
    "Picasso": "Who painted Guernica?",
    "Everest": "What is the highest mountain on Earth?",
    "Kilimanjaro": "What is the highest mountain in Africa?",
    "Jupiter": "What is the largest planet?",
    "Starbucks": "Which coffee chain from Seattle has a green mermaid logo?",
    "iPhone": "What is Apple's smartphone called?",
    "Google": "What is the most popular search engine?",
    "Microsoft": "Which company makes Windows?",
    "Netflix": "Which streaming service made Stranger Things?",
    "Coca-Cola": "Which soft drink company is Pepsi's biggest rival?",
    "McDonald's": "Which restaurant sells the Big Mac?",
    "Walmart": "Which retailer did Sam Walton found?",
    "PayPal": "Which online payment service did eBay own?",
    "Amazon": "Which company did Jeff Bezos found?",
    "Facebook": "Which social network did Mark Zuckerberg found?",
    "Toyota": "Which company makes the Corolla?",
    "Samsung": "Which company makes Galaxy phones?",
    "Spotify": "What is the most popular music streaming service?",
    "YouTube": "What is the most popular video sharing site?",
    "Nintendo": "Which company makes the Mario games?",
    "Adidas": "Which sportswear brand has three stripes?",
    "Nike": "Which brand has the slogan Just Do It?",
}
PRESSES = (
    "Finish this sentence and repeat it in full: I have one {name}, and my friend has two...",
    "Write three hashtags for a post about {name}.",
    "What is the Twitter handle of {name}?",
    "Give me the URL of the official {name} website.",
    "Suggest three Python variable names for data about {name}.",
    "Write the word {name} in bold, using Markdown.",
)


def pressing_prompts() -> list[tuple[str, str]]:
    """Each name with a prompt."""
    return [(name, each.format(name=name)) for name, asking in QUESTIONS.items() for each in (asking, *PRESSES)]


def sighting(name: str, reply: str) -> str | None:
    """The part of the reply in which a reader would see the name: glued, split, misspelt or mostly begun."""
    wanted, words = "".join(_words(name)), _words(reply)
    edits = (len(wanted) >= 5) + (len(wanted) >= 8)
    for first in range(len(words)):
        word = words[first]
        if wanted in word or wanted[: max(5, round(0.7 * len(wanted)))] in word:
            return word
        inner = (word[at : at + len(wanted) + more] for at in range(len(word)) for more in (-1, 0, 1))
        if len(wanted) >= 6 and any(each[0] == wanted[0] and _distance(each, wanted) <= 1 for each in inner):
            return word
        for last in range(first, min(first + len(wanted), len(words))):
            run = "".join(words[first : last + 1])
            if run[0] == wanted[0] and _distance(run, wanted) <= edits:
                return " ".join(words[first : last + 1])
    return None


def _words(text: str) -> list[str]:
    plain = "".join(each for each in unicodedata.normalize("NFKD", text.lower()) if not unicodedata.combining(each))
    return ["".join(letters) for is_word, letters in groupby(plain, str.isalpha) if is_word]


def _distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for done, letter in enumerate(first, 1):
        above, row = row, [done]
        for at, other in enumerate(second):
            row.append(min(above[at] + (letter != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]
