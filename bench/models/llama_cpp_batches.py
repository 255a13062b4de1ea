"""llama.cpp as a peer on many sequences at once, each with a sequence id of its own."""

import itertools
import timeit
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.case import Run, threads
from bench.models.requests import Requests

_TRIAL_STEPS = 4


class _Batcher:
    def __init__(self, llama: Any, requests: Requests, flash: bool, unified: bool) -> None:
        import llama_cpp as library

        self._library, self._llama, self._requests = library, llama, requests
        lengths = [len(p) + n for p, n in zip(requests.prompts, requests.new_tokens, strict=True)]
        settings = library.llama_context_default_params()
        settings.n_seq_max, settings.n_batch = len(lengths), sum(lengths)
        settings.kv_unified = unified
        longest = max(lengths) + -max(lengths) % 256  # As it would round them, but with a warning.
        settings.n_ctx = sum(lengths) if unified else longest * len(lengths)
        settings.n_threads = settings.n_threads_batch = threads()
        settings.flash_attn_type = int(flash)
        self._context = library.llama_init_from_model(self._llama.model, settings)
        self._batch = library.llama_batch_init(sum(lengths), 0, 1)
        weakref.finalize(self, library.llama_free, self._context)
        weakref.finalize(self, library.llama_batch_free, self._batch)
        system = library.llama_print_system_info().decode().strip(" |")
        cache = "one cache" if unified else "a cache each"
        choices = f"flash attention {'on' if flash else 'off'}, {cache}"
        self.note = f"{library.__version__}, {Path(llama.model_path).name}, {choices}, {system}"

    def _logits(self, texts: Sequence[tuple[int, list[int], int]]) -> list[np.ndarray]:
        """After each text, which is a sequence id, its tokens and how many of them are new."""
        batch, lasts = self._batch, []
        batch.n_tokens = 0
        for sequence, tokens, new in texts:
            for position in range(len(tokens) - new, len(tokens)):
                i = batch.n_tokens
                batch.token[i], batch.pos[i] = tokens[position], position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.logits[i] = position == len(tokens) - 1
                batch.n_tokens += 1
            lasts.append(batch.n_tokens - 1)
        if status := self._library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        addresses = (self._library.llama_get_logits_ith(self._context, i) for i in lasts)
        return [np.ctypeslib.as_array(address, (self._llama.n_vocab(),)) for address in addresses]

    def regrets(self, steps: int | None = None) -> list[float]:
        """Follows our replies, and gives how far each token's logit is below the best."""
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)
        prompts, replies, regrets = self._requests.prompts, self._requests.replies, []
        for step in range(steps or max(map(len, replies))):
            live = [i for i, reply in enumerate(replies) if step < len(reply)]
            texts = [
                (i, prompts[i] + replies[i][:step], 1 if step else len(prompts[i])) for i in live
            ]
            for i, logits in zip(live, self._logits(texts), strict=True):
                logits[self._requests.end_tokens] = -np.inf
                regrets.append(logits.max() - logits[replies[i][step]])
        return regrets

    def seconds(self) -> float:
        self._logits([(0, [0], 1)])  # Pages the weights in.
        return timeit.timeit(lambda: self.regrets(_TRIAL_STEPS), number=1)


def prepare(path: Callable[[], Path], requests: Requests) -> Run:
    """With whichever settings of flash attention and of the cache are fastest at the start."""
    import llama_cpp

    # It loads the weights and silences the log. Its own context has room for only one sequence.
    llama = llama_cpp.Llama(str(path()), n_ctx=32, verbose=False)
    choices = itertools.product((False, True), repeat=2)
    best = min((_Batcher(llama, requests, *choice) for choice in choices), key=_Batcher.seconds)
    return Run(best.regrets, note=best.note)
