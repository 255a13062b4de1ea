"""Has lm-eval score a small task through the server, and compares with transformers in float32.

It needs `pip install "lm-eval[api,hf]"`, and downloads no data.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.server.remote import JAXOPS, started

_TOLERANCE = 0.05  # Of a log-likelihood. The server's cache is float16.
_QUESTIONS = {
    "The capital of France is": ["Paris", "Lyon", "a large blue whale"],
    "Two plus two equals": ["four", "seventeen", "4."],
    "Water freezes at zero degrees": ["Celsius", "of separation", "Fahrenheit"],
    "def square(x):\n    return": ["x * x", "None", "x + '日本'"],
    "She poured milk into her café au": ["lait", "revoir", "😀"],
    "Bees make honey. " * 70 + "Bees make": ["honey.", "milk.", "honey. Bees make honey."],
    "The Earth goes around the": ["Sun", "Moon", "corner, twice a day"],
    "Roses are red, violets are": ["blue", "green", "<|im_end|>"],
}


def _task(folder: Path) -> dict[str, Any]:
    rows = [json.dumps({"text": text, "endings": x}) for text, x in _QUESTIONS.items()]
    (folder / "task.jsonl").write_text("\n".join(rows))
    files = {"data_files": {"test": str(folder / "task.jsonl")}, "cache_dir": str(folder)}
    return {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }


def _evaluate(kind: str, batch: int, **settings: Any) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy; and of each ending, its log-likelihood and whether it is the greedy one."""
    import lm_eval

    with tempfile.TemporaryDirectory() as folder:
        tasks = [_task(Path(folder))]
        result = lm_eval.simple_evaluate(kind, settings, tasks, batch_size=batch, device="cpu")
    scores = [x for sample in result["samples"]["endings"] for x in sample["filtered_resps"]]
    return result["results"]["endings"]["acc,none"], scores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.server.evaluation", description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with started(*JAXOPS, "-m", model) as remote:
        url = f"http://127.0.0.1:{remote.port}/v1/completions"
        served = {"model": model, "base_url": url, "tokenizer_backend": "remote"}
        accuracy, ours = _evaluate("local-completions", 4, **served)
    expected, theirs = _evaluate("hf", 1, pretrained=model, dtype="float32")

    pairs = list(zip(ours, theirs, strict=True))
    error, differing = max(abs(a[0] - b[0]) for a, b in pairs), sum(a[1] != b[1] for a, b in pairs)
    print(f"Accuracy: {accuracy:.3f}; transformers: {expected:.3f}")
    print(f"Of {len(pairs)} log-likelihoods, the largest difference is {error:.2g}")
    print(f"{sum(x[1] for x in theirs)} endings are greedy, and {differing} are judged differently")
    if error > _TOLERANCE or differing or accuracy != expected:
        sys.exit("The server disagrees with transformers.")


if __name__ == "__main__":
    main()
