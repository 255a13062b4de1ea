"""Measures a step of LoRA with AdamW, beside transformers with PEFT: its time and peak memory.

Run it as `python -m bench.models.lora`. Each contender has a process of its own, and they take
turns. First, the loss and the gradient on each format must agree with PEFT's on the same values.
"""

import argparse
import contextlib
import functools
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TOKENS = np.random.default_rng(0).integers(1000, 30000, (4, 256))
_TARGETS: dict[str, Any] = {"all-linear": "all-linear", "qv": ["q_proj", "v_proj"]}
_PEER = "PEFT, float32"
_RATE = 1e-5

Step = Callable[[], tuple[float, list[Any]]]  # Gives the loss, and the gradients by their names.
_step: Step  # That of this process.


def _ours(model_path: str, adapter: Path, remat: bool) -> Step:
    import jax
    import optax

    import jaxops

    model, optimizer = jaxops.load(model_path), optax.adamw(_RATE)
    lora = jaxops.LoRA.load(adapter, model)
    carried = [lora, jax.jit(optimizer.init)(lora)]

    @jax.jit(donate_argnums=(0, 1))
    def update(lora: Any, state: Any, model: Any, tokens: Any) -> Any:
        def loss(lora: Any) -> Any:
            return -model.with_adapter(lora).token_logprobs(tokens, remat=remat).mean()

        value, gradient = jax.value_and_grad(loss)(lora)
        changes, state = optimizer.update(gradient, state, lora)
        return optax.apply_updates(lora, changes), state, value, gradient

    def step() -> tuple[float, list[Any]]:
        *carried[:], value, gradient = jax.block_until_ready(update(*carried, model, _TOKENS))
        return float(value), jax.tree.leaves(gradient)

    return step


def _peft(model_path: str, adapter: Path, remat: bool, threads: int) -> Step:
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    if remat:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).train()
    trained = [x for _, x in sorted(model.named_parameters()) if x.requires_grad]
    optimizer, tokens = torch.optim.AdamW(trained, _RATE, fused=True), torch.tensor(_TOKENS)

    def step() -> tuple[float, list[Any]]:
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        return loss.item(), [x.grad for x in trained]

    return step


def _start(make: Callable[[], Step]) -> tuple[float, np.ndarray]:
    """The seconds of the first step, and its loss followed by its gradient."""
    global _step
    _step, start = make(), time.perf_counter()
    loss, gradients = _step()
    seconds = time.perf_counter() - start
    return seconds, np.concatenate([[np.float32(loss)], *(np.ravel(x) for x in gradients)])


def _turn() -> tuple[float, int]:
    """The seconds of a step, and the most bytes that have been resident."""
    start = time.perf_counter()
    _step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024)


def _prepared(mix: str, targets: str) -> tuple[str, Path, np.ndarray, int]:
    """The model and the adapter to load, what PEFT gives on their values, and the threads."""
    import jax

    import jaxops
    from bench.case import threads
    from bench.models import files

    path = str(files.gguf(_REPO, mix))

    def write(folder: Path) -> None:
        model, rng = jaxops.load(path), np.random.default_rng(0)
        lora = jaxops.LoRA.create(jax.random.key(0), model, targets=_TARGETS[targets])
        # With B at zero, A would have no gradient.
        jax.tree.map(lambda x: x + 0.003 * rng.standard_normal(x.shape), lora).save(folder)
        with tempfile.TemporaryDirectory() as values:
            jaxops.save(model, values)
            np.save(
                folder / "answer.npy", _start(lambda: _peft(values, folder, False, threads()))[1]
            )

    folder = files.cached(f"{Path(path).stem}.{targets}.lora", write)
    return path, folder, np.load(folder / "answer.npy"), threads()


def _tolerances(mix: str) -> tuple[float, float]:
    """Of the loss and the gradient, by what the products round their inputs to."""
    import jaxops

    if "f" not in mix:  # To int8.
        return 2e-3, 0.1
    return 1e-5, 1e-2 if (mix, jaxops.info()["isa"]) == ("bf16", "avx512_bf16") else 1e-3


def _errors(mix: str, answer: np.ndarray, expected: np.ndarray, most: tuple[float, float]) -> str:
    loss = abs(answer[0] / expected[0] - 1)
    gradient = np.linalg.norm(answer[1:] - expected[1:]) / np.linalg.norm(expected[1:])
    if not (loss < most[0] and gradient < most[1]):
        raise RuntimeError(f"{mix}: the loss differs by {loss:.1e}, the gradient by {gradient:.1e}")
    return f"{loss:.0e}, {gradient:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models.lora", description=__doc__)
    add = parser.add_argument
    add("formats", nargs="*", default=["q4_0", "q8_0", "bf16"], help="of the base model")
    add("--targets", choices=_TARGETS, default="all-linear", help="qv: only q_proj and v_proj")
    add("--remat", choices=["on", "off"], help="by default both")
    add("--peer-remat", action="store_true", help="also PEFT with gradient checkpointing")
    add("--rounds", type=int, default=3, help="0 only prepares the files")
    arguments = parser.parse_args()
    remats = [arguments.remat == "on"] if arguments.remat else [True, False]

    # A child's peak starts from its parent's, so this process loads nothing itself.
    process = functools.partial(ProcessPoolExecutor, 1, get_context("spawn"))
    contenders: dict[tuple[str, bool], Any] = {}
    expected = {}
    for mix in arguments.formats:
        with process() as other:
            path, adapter, expected[mix], threads = other.submit(
                _prepared, mix, arguments.targets
            ).result()
        contenders |= {(mix, x): functools.partial(_ours, path, adapter, x) for x in remats}
    for remat in {False, arguments.peer_remat}:
        contenders[_PEER, remat] = functools.partial(_peft, _REPO, adapter, remat, threads)
    if not arguments.rounds:
        return

    with contextlib.ExitStack() as stack:
        workers = {key: stack.enter_context(process()) for key in contenders}
        notes = {}
        for key, worker in workers.items():
            seconds, answer = worker.submit(_start, contenders[key]).result()
            mix, errors = key[0], ""
            if mix != _PEER:
                most = worker.submit(_tolerances, mix).result()
                errors = _errors(mix, answer, expected[mix], most)
            notes[key] = f"{seconds:.0f} s | {errors}"
        rounds = [
            {key: worker.submit(_turn).result() for key, worker in workers.items()}
            for _ in range(arguments.rounds)
        ]

    results = {
        key: (statistics.median(x[key][0] for x in rounds), rounds[-1][key][1]) for key in notes
    }
    print("| Weights | Remat | Step | Peak memory | First step | Error of loss, gradient |")
    print("|---|---|---|---|---|---|")
    peer_seconds, peer_peak = results[_PEER, False]
    for (name, remat), (seconds, peak) in results.items():
        speed = f"{seconds:.1f} s, {peer_seconds / seconds:.2f}×"
        memory = f"{peak / 1e9:.2f} GB, {peak / peer_peak:.0%}"
        print(
            f"| {name} | {'on' if remat else 'off'} | {speed} | {memory} | {notes[name, remat]} |"
        )


if __name__ == "__main__":
    main()
