"""The child process of `checker`. For each line of rules it writes a verdict, or null if they pass a limit."""

import json
import os
import re
import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

MOST_SECONDS = 0.15  # of processor time
MOST_BYTES = 64 * 2**20
STACK_BYTES = 2**20  # Far less than the sampler's threads have.
REMEDIES = {
    "NoExtension": "no text can satisfy it",
    "oneOf constraints": "oneOf is supported only where its branches cannot overlap; use anyOf",
    "not present in a registry": "it refers to another document, and Bridle fetches none; put that under $defs",
}


class Bytes:
    """A vocabulary with a token for each byte."""

    bos_token_id, eos_token_id = None, 256
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def problem_of(rules: list[str], tokenizer: LLTokenizer) -> str:
    named = {f"rule_{index}": rule for index, rule in enumerate(rules)}
    lines = ['%llguidance {"no_forcing": true}', f"start: {' | '.join(named)}", *map(": ".join, named.items())]
    matcher = LLMatcher(tokenizer, "\n".join(lines), log_level=0)
    matcher.compute_bitmask()
    if not (error := matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1])):
        return ""
    # Without the lines of our own grammar, which the client never saw.
    cause = re.split(r"\n\s*\d+ \| |\n<state>", error)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause).split())
    return next((remedy for sign, remedy in REMEDIES.items() if sign in cause), f"it cannot be enforced: {cause:.300}")


def judge(line: bytes, tokenizer: LLTokenizer) -> None:
    rules, index = json.loads(line), -1
    if (problem := problem_of(rules, tokenizer)) and len(rules) > 1:
        alone = ((at, problem_of([rule], tokenizer)) for at, rule in enumerate(rules))
        index, problem = next((each for each in alone if each[1]), (index, problem))
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps([index, problem]), flush=True)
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
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # Its signal ends the process.
            thread = threading.Thread(target=judge, args=(line, tokenizer))
            thread.start()
            thread.join()
            os._exit(1)
        if os.waitpid(child, 0)[1]:
            print("null", flush=True)


if __name__ == "__main__":
    serve()
