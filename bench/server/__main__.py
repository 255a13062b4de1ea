"""Times `jaxops serve` beside llama-server, on the same GGUF file and the same requests."""

import argparse
import contextlib
import functools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bench.case import OURS, threads
from bench.models import files
from bench.server.remote import JAXOPS, Remote, started

_WORDS = "river stone house light water paper music table green night story world".split()  # noqa: SIM905
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama-server's.
_SPARE_TOKENS = 320  # Of the cache, for each client.


class Round(NamedTuple):
    tokens_per_second: float
    first_token: float  # The median of the clients' seconds.
    last_first_token: float


def _prompt(words: int, seed: str) -> str:
    """No two begin alike, so a cache of prefixes saves only what the template writes."""
    return f"{seed}. Write a story with: " + " ".join(random.Random(seed).choices(_WORDS, k=words))


def _ask(remote: Remote, tokens: int, prompt: str) -> float:
    """The seconds to the first text."""
    start, first = time.perf_counter(), 0.0
    fixed = {"max_tokens": tokens, "ignore_eos": True, "stream_options": {"include_usage": True}}
    for chunk in remote.chat(prompt, **_SAMPLING, **fixed):
        if not first and any(choice["delta"].get("content") for choice in chunk["choices"]):
            first = time.perf_counter() - start
    if (written := chunk["usage"]["completion_tokens"]) != tokens:
        raise RuntimeError(f"a reply has {written} tokens, not {tokens}")
    return first


def _round(remote: Remote, clients: int, number: int, sizes: argparse.Namespace) -> Round:
    prompts = [_prompt(sizes.words, f"{client}-{clients}-{number}") for client in range(clients)]
    time.sleep(0.1)  # The other server's idle threads spin for a while.
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        firsts = list(pool.map(functools.partial(_ask, remote, sizes.tokens), prompts))
    speed = clients * sizes.tokens / (time.perf_counter() - start)
    return Round(speed, statistics.median(firsts), max(firsts))


def _check_agreement(servers: dict[str, Remote]) -> None:
    """Each must make as many tokens of a chat, and find the same one likeliest after it."""
    answers = {}
    for name, remote in servers.items():
        settings = {"temperature": 0, "max_tokens": 1, "stream_options": {"include_usage": True}}
        *chunks, last = remote.chat("What is the capital of France?", **settings)
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        answers[name] = text, last["usage"]["prompt_tokens"]
    if len(set(answers.values())) > 1:
        raise RuntimeError(f"the servers disagree: {answers}")


def _measure(
    servers: dict[str, Remote], clients: int, sizes: argparse.Namespace
) -> dict[str, Round]:
    """The peer's slower setting has only the first round."""
    rounds = {name: [_round(remote, clients, 0, sizes)] for name, remote in servers.items()}
    peers = sorted(servers.keys() - {OURS}, key=lambda name: rounds[name][0].tokens_per_second)
    kept = [OURS, *peers[-1:]]
    for number in range(1, sizes.rounds):
        for name in kept:
            rounds[name].append(_round(servers[name], clients, number, sizes))
    return {name: Round(*map(statistics.median, zip(*rounds[name], strict=True))) for name in kept}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.server", description=__doc__)
    add = parser.add_argument
    add("formats", nargs="*", default=["q4_0", "q8_0"])
    add("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--llama-server", metavar="PATH", help="compiled for this CPU; without it, it is absent")
    add("--clients", type=int, action="append", help="repeatable; 16 and 1 by default")
    add("--words", type=int, default=32, help="in a prompt")
    add("--tokens", type=int, default=64, help="in a reply")
    add("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    counts = arguments.clients or [16, 1]

    print("| Weights | Clients | Server | Tokens a second | First token: median | Latest |")
    print("|---|---|---|---|---|---|", flush=True)
    for mix in arguments.formats:
        flags = ["-m", files.gguf(arguments.model, mix), "-t", threads(), "-np", max(counts)]
        flags += ["-c", max(counts) * (arguments.words + arguments.tokens + _SPARE_TOKENS)]
        commands = {OURS: [*JAXOPS, *flags]}
        for flash in ["on", "off"] if arguments.llama_server else []:
            commands[f"llama-server -fa {flash}"] = [arguments.llama_server, *flags, "-fa", flash]
        with contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(started(*x)) for name, x in commands.items()}
            _check_agreement(servers)
            for clients in counts:
                for name, (speed, first, last) in _measure(servers, clients, arguments).items():
                    cells = f"{name} | {speed:.0f} | {first:.2f} s | {last:.2f} s"
                    print(f"| {mix} | {clients} | {cells} |", flush=True)
                if not arguments.llama_server:
                    print(f"| {mix} | {clients} | llama-server | absent | | |")


if __name__ == "__main__":
    main()
