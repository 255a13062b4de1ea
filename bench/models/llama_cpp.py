"""llama.cpp as a peer, on the same GGUF file as jaxops."""

import importlib
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bench.case import Run, threads
from bench.models.work import Work

_TRIAL_STEPS = 16


class _Engine:
    def __init__(self, path: Path, work: Work, flash_attention: bool) -> None:
        import llama_cpp

        self._library = llama_cpp
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=len(work.context) + work.tokens,
            n_threads=threads(),
            n_threads_batch=threads(),
            flash_attn=flash_attention,
            verbose=False,
        )
        system = llama_cpp.llama_print_system_info().decode().strip(" |")
        flash = "on" if flash_attention else "off"
        self.note = f"{llama_cpp.__version__}, {path.name}, flash attention {flash}, {system}"
        self._llama.eval(work.context)
        self._context_length = len(work.context)

    def evaluate(self, steps: Sequence[list[int]]) -> np.ndarray:
        if self._context_length:
            self._llama.n_tokens = self._context_length  # `eval` forgets what came later.
        else:
            self._llama.reset()
        for tokens in steps:
            self._llama.eval(tokens)
            address = self._library.llama_get_logits_ith(self._llama.ctx, -1)
            logits = np.ctypeslib.as_array(address, (self._llama.n_vocab(),))
            logits.argmax()
        return logits

    def seconds(self, steps: Sequence[list[int]]) -> float:
        self.evaluate([[0]])  # Pages the weights in.
        return timeit.timeit(lambda: self.evaluate(steps), number=1)


def prepare(candidates: Sequence[Callable[[], Path]], work: Work) -> Run:
    """With whichever file and setting of flash attention is fastest at the start of this work."""
    importlib.import_module("llama_cpp")  # If it is absent, no file is written.
    engines = (_Engine(path(), work, flash) for path in candidates for flash in (False, True))
    best = min(engines, key=lambda engine: engine.seconds(work.inputs[:_TRIAL_STEPS]))
    return Run(lambda: best.evaluate(work.inputs), note=best.note)


def perplexity(path: Path, text: str, chunks: int, context_size: int = 512) -> float:
    """Of the second half of each chunk, as in llama-perplexity, for a model with no first token."""
    import llama_cpp

    settings = {"n_ctx": context_size, "n_threads_batch": threads(), "logits_all": True}
    llama, half = llama_cpp.Llama(str(path), verbose=False, **settings), context_size // 2
    tokens = llama.tokenize(text.encode(), add_bos=False)[: chunks * context_size]
    losses = []
    for chunk in np.reshape(tokens, (chunks, context_size)):
        llama.reset()
        llama.eval(chunk.tolist())
        logits, targets = llama.scores[half : context_size - 1].astype(float), chunk[half + 1 :]
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(targets)), targets])
    return float(np.exp(np.mean(losses)))
