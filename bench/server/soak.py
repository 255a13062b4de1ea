"""Has many clients connect, stream and drop, and fails if memory grows or a page stays held."""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from bench.server.remote import JAXOPS, Remote, started

_SAMPLES = 30
_MOST_GROWTH = 0.02  # From the second third of the run to the last. In the first, caches fill.
_HELD = "requests_in_flight", "replies_running", "replies_waiting", "cache_pages_in_use"


def _metrics(remote: Remote) -> dict[str, float]:
    families = text_string_to_metric_families(remote.get("/metrics")[1])
    return {
        "_".join([x.name.removeprefix("jaxops_"), *x.labels.values()]): x.value
        for family in families
        for x in family.samples
    }


def _client(remote: Remote, deadline: float, seed: int) -> int:
    """The number of its requests. Most end early: in the body, in the queue or in the reply."""
    draw, count = random.Random(seed), 0
    while time.monotonic() < deadline:
        text = "We share this. " * draw.randrange(4) + draw.randbytes(draw.randrange(1, 40)).hex()
        settings: dict[str, Any] = {
            "max_tokens": draw.randrange(1, 99),
            "n": draw.choice([1, 1, 3]),
        }
        settings |= draw.choice(
            [{"ignore_eos": True}, {"stop": "e"}, {"logprobs": True}, {"regex": f"{count}[a-z]+"}]
        )
        if draw.random() < 0.3:
            body = json.dumps({"prompt": text, "max_tokens": 99, "stream": draw.random() < 0.5})
            length = len(body) + draw.choice([0, 0, 1])
            with remote.connect() as connection:
                connection.request("POST", "/v1/completions", body, {"Content-Length": str(length)})
                time.sleep(draw.random() / 10)
        else:
            with contextlib.closing(remote.chat(text, **settings)) as chunks:
                list(itertools.islice(chunks, draw.choice([1, 2, 4, None])))
        count += 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.server.soak", description=__doc__)
    parser.add_argument("-m", "--model", help="by default, the tests' tiny one")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if (model := arguments.model) is None:
            from tests.models import scripted

            model = scripted.write(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        remote = stack.enter_context(started(*JAXOPS, "-m", model))
        deadline, sizes = time.monotonic() + arguments.seconds, []
        with ThreadPoolExecutor(arguments.clients) as pool:
            clients = [pool.submit(_client, remote, deadline, x) for x in range(arguments.clients)]
            for left in range(_SAMPLES, 0, -1):
                time.sleep(max(deadline - time.monotonic(), 0) / left)
                sizes.append(_metrics(remote)["process_resident_memory_bytes"] / 1e6)
        requests = sum(client.result() for client in clients)
        time.sleep(2)
        after = _metrics(remote)

    third = _SAMPLES // 3
    _, middle, last = (statistics.median(sizes[x * third :][:third]) for x in range(3))
    print(f"{requests} requests, {after['completion_tokens_total']:.0f} tokens")
    print("Resident MB:", *(f"{size:.0f}" for size in sizes))
    print("At the end:", ", ".join(f"{name} {after[name]:.0f}" for name in _HELD))
    if failures := after.get("responses_total_500"):
        sys.exit(f"The server failed {failures:.0f} requests.")
    if last > middle * (1 + _MOST_GROWTH) or any(after[name] for name in _HELD):
        sys.exit("The server has kept something.")


if __name__ == "__main__":
    main()
