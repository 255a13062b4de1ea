import re
from pathlib import Path

import numpy as np

from tests.ops.attention_oracle import oracle
from tests.support import assert_close, f64, kernels_in


def test_the_documented_indexer_loop_is_right_and_is_one_program():
    page = (Path(__file__).parents[2] / "docs/attention.md").read_text("utf-8")
    example = {}
    exec(re.search(r"## Sparse attention.*?```python\n(.*?)```", page, re.DOTALL)[1], example)

    given = {name: f64(x).swapaxes(0, 1) for name, x in example["tokens"].items()}
    matches = np.einsum("bthd,bsd->bths", given["index_query"], given["index_key"]).clip(0)
    scores = np.einsum("bth,bths->bts", given["index_weight"], matches)
    chosen = np.argsort(np.where(np.tri(example["STEPS"]), -scores, np.inf))[..., : example["KEPT"]]
    key, value = (given[name][:, :, 0].astype(np.float16) for name in ("key", "value"))
    expected, _ = oracle(given["query"][:, :, 0], key, value, is_causal=True, kv_indices=chosen)
    assert_close(np.asarray(example["outputs"])[:, :, 0].swapaxes(0, 1), expected)

    program = example["decode"].lower(example["tokens"]).compile()
    assert sorted(kernels_in(program)) == ["attention", "kv_cache_append", "top_k"]
    assert not re.search(r"callback|(infeed|outfeed|send|recv)\(", program.as_text())
