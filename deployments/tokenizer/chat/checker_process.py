"""The child process of `checker`. It answers each line with a verdict on each ladder, or with null past a limit."""

import json
import os
import re
import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

MOST_BYTES = 64 * 2**20
STACK_BYTES = 2**20  # Far less than the sampler's threads have.
NO_FORCING = '%llguidance {"no_forcing": true}'
SPECIAL_TOKEN = re.compile(r"(?<![^ (])<\[\d+\]>")
REMEDIES = {
    "NoExtension": "no text can satisfy it",
    "oneOf constraints": "oneOf is supported only where its branches cannot overlap; use anyOf",
    "not present in a registry": "it refers to another document, and Bridle fetches none; put that under $defs",
}


class Bytes:
    """A vocabulary with a token for each byte."""

    bos_token_id, eos_token_id = None, 256
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>", b"\xff<special>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def problem_of(steps: list[str], tokenizer: LLTokenizer) -> str:
    """The steps are JSON schemas and lexemes, or else one whole grammar."""
    named = {f"{'rule' if step.startswith('%json') else 'LEXEME'}_{index}": step for index, step in enumerate(steps)}
    source = "\n".join([NO_FORCING, f"start: {' | '.join(named)}", *map(": ".join, named.items())])
    if steps[0].startswith(NO_FORCING):  # This vocabulary's one special token stands for all of the model's.
        source = SPECIAL_TOKEN.sub("<[257]>", steps[0])
    matcher = LLMatcher(tokenizer, source, log_level=0)
    matcher.compute_bitmask()
    warnings = [] if '"lenient":true}}' in source else matcher.get_grammar_warnings()
    if not (error := matcher.get_error() or "".join(warnings[:1])):
        return ""
    # Without the lines of our own grammar, which the client never saw.
    cause = re.split(r"\n\s*\d+ \| |\n<state>", error)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause).split())
    return next((remedy for sign, remedy in REMEDIES.items() if sign in cause), f"it cannot be enforced: {cause:.300}")


def climb(ladders: list[list[str]], tokenizer: LLTokenizer) -> list[tuple[int, str]]:
    """Most first steps are fine, and it is much quicker to try them together."""
    if len(ladders) == 1:
        for index, step in enumerate(ladders[0]):
            if not (problem := problem_of([step], tokenizer)):
                return [(index, "")]
        return [(0, problem)]
    if not problem_of([steps[0] for steps in ladders], tokenizer):
        return [(0, "")] * len(ladders)
    half = len(ladders) // 2
    return climb(ladders[:half], tokenizer) + climb(ladders[half:], tokenizer)


def judge(line: bytes, tokenizer: LLTokenizer) -> None:
    seconds, ladders = json.loads(line)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
    verdicts = climb(ladders, tokenizer)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(verdicts), flush=True)
    os._exit(0)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its parent closes the pipe.
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MOST_BYTES)):
        with suppress(ValueError, OSError):  # macOS does not limit memory.
            resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK_BYTES)
    tokenizer = LLTokenizer(TokenizerWrapper(Bytes()))
    for line in sys.stdin.buffer:
        if not (child := os.fork()):  # A fork that dies costs far less than starting Python again.
            thread = threading.Thread(target=judge, args=(line, tokenizer))
            thread.start()
            thread.join()
            os._exit(1)
        if os.waitpid(child, 0)[1]:
            print("null", flush=True)


if __name__ == "__main__":
    serve()
