"""SmolLM2-1.7B-Instruct at one client against llama.cpp: at int4, with a draft model, and with copied drafts."""

import argparse
import os
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.workload import give_the_machine_to, list_file, show, show_ratio
from deployments.settings import DEFAULT_MODEL
from tests.servers import bridle, peak_mib, server

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FIELDS = {"max_tokens": 96, "temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": 1}
CHATS = [
    "Explain how a rainbow forms.",
    "Give me some advice for a first job interview.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that checks whether a number is prime, and explain it.",
    "What were the main causes of the French Revolution?",
]
EDITS = [
    """Correct the spelling in this text, and give only the corrected text:

The comittee met on Tuesday to discuss the new bridge over the river. Most members agreed that the old one is no \
longer safe for heavy lorries, but they could not agree on who should pay for the work. A second meeting will be held \
next month, after the engineers have finnished their report on the foundations and the likely cost of repairs.""",
    """Rename the variable total to amount in this code, and give only the code:

def invoice(items, tax):
    total = 0
    for item in items:
        if item.is_taxed:
            total += item.price * item.count * (1 + tax)
        else:
            total += item.price * item.count
    return round(total, 2)""",
    """Quote this notice word for word:

Visitors must sign in at the front desk and wear a badge at all times. Bags may be searched on the way in and on the \
way out. Photography is not allowed in the workshops, and children under twelve must stay with an adult. In case of \
fire, leave by the nearest door and gather in the north car park, where a warden will check your name.""",
]
DRAFTED = ["--draft-model", DEFAULT_MODEL]
SERVERS = {
    "int4-drafted": ["--precision=int4", *DRAFTED],
    "int4-plain": ["--precision=int4", "--drafts=off"],
    "int4-copied": ["--precision=int4"],
    "int8-drafted": ["--precision=int8", *DRAFTED],
    "int8-plain": ["--precision=int8", "--drafts=off"],
}


def tokens_per_second(url: str, prompt: str) -> float:
    """Of the whole request, its prompt included."""
    body = {"messages": [{"role": "user", "content": prompt}], **FIELDS}
    with httpx.Client(timeout=600) as client:
        began = time.perf_counter()
        reply = client.post(f"{url}/v1/chat/completions", json=body).raise_for_status().json()
    return float(reply["usage"]["completion_tokens"]) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("q4_k_m_gguf", type=Path)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=["int4-drafted", "int4-plain"])
    parser.add_argument("--edits", action="store_true", help="use prompts whose replies quote them, and not chats")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        common = [MODEL, "--blocklist", stack.enter_context(list_file(20_000))]
        llama = [arguments.llama_server, "-m", arguments.q4_k_m_gguf, "-t", os.cpu_count(), "-c", 2048]
        servers = {name: stack.enter_context(bridle(*common, *SERVERS[name])) for name in arguments.servers}
        servers["llama.cpp"] = stack.enter_context(server(llama, "listening on"))
        stack.callback(give_the_machine_to, None, servers)
        speeds: dict[str, list[float]] = {name: [] for name in servers}
        for prompt in ["Count from one to ten.", *(EDITS if arguments.edits else CHATS)]:  # The first warms them up.
            for name, running in servers.items():
                give_the_machine_to(name, servers)
                speeds[name].append(tokens_per_second(running.url, prompt))
        show("llama.cpp", speeds["llama.cpp"][1:], " tokens/s")
        for name in arguments.servers:
            show(name, speeds[name][1:], " tokens/s")
            show_ratio("  against llama.cpp", speeds[name][1:], speeds["llama.cpp"][1:])
            memory = peak_mib(servers[name].replica("model"))
            print(f"  ready in {servers[name].seconds_to_ready:.1f} s; the model replica peaked at {memory:.0f} MiB")


if __name__ == "__main__":
    main()
