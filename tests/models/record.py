"""Records what transformers makes of the tiny models: `python -m tests.models.record`."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.models import tiny


def transformers_model(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval().requires_grad_(False)


def transformers_logits(model, tokens):
    import torch

    return model(torch.tensor(tokens)[None]).logits[0].numpy()


def stock_model(folder, config):
    """A model with transformers' own initial weights."""
    import transformers

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    architecture = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(architecture).eval().requires_grad_(False)


def run(folder, name):
    """The shapes of a tiny model's tensors as transformers saves them, and its logits."""
    stock_model(folder, tiny.CONFIGS[name]).save_pretrained(folder)
    shapes = {tensor: x.shape for tensor, x in load_file(folder / "model.safetensors").items()}
    tiny.write(folder, name, weights={key: tiny.draw(key, shape) for key, shape in shapes.items()})
    return shapes, transformers_logits(transformers_model(folder), tiny.TOKENS)


def main():
    shapes, logits = {}, {}
    with tempfile.TemporaryDirectory() as root:
        for name in tiny.CONFIGS:
            shapes[name], logits[name] = run(Path(root, name), name)
    np.savez_compressed(tiny.RECORDING, shapes=json.dumps(shapes, sort_keys=True), **logits)


if __name__ == "__main__":
    main()
