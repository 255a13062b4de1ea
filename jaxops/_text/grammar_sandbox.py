"""The program that tries a grammar first: a line of JSON in, and one out if it survives.

llguidance can overflow its stack on a deep grammar, or take gigabytes for a long pattern.
"""

import contextlib
import json
import resource
import signal
import sys
import threading

import llguidance

_MAX_MEMORY = 512 << 20
_STACK_BYTES = 2 << 20  # Well under what the thread that then uses the grammar has.


def _serve() -> None:
    vocabulary = llguidance.LLTokenizer("byte")
    for request in map(json.loads, sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        # With no vocabulary it passes over special tokens, at which the other would give up.
        llguidance.LLMatcher.validate_grammar(request["definition"])
        llguidance.LLMatcher(vocabulary, request["definition"], log_level=0).compute_bitmask()
        print("{}", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, whatever that is doing.
    for kind, limit in (resource.RLIMIT_DATA, _MAX_MEMORY), (resource.RLIMIT_CORE, 0):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
