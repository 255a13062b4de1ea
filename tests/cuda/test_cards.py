"""The kernels on other cards than an H100."""

import jax
import pytest

import jaxops
from tests.cuda import emulation
from tests.gpu import test_paths
from tests.ops.attention_oracle import inputs, oracle
from tests.support import assert_close, compiled

# Before sm_90 a row is one block's. Only the A100 has the shared memory for one of this length.
VOCABULARY = 26003
CARDS = {
    "A100": emulation.A100,
    "RTX 3090": emulation.RTX_3090,
    "clusters that spill": emulation.H100._replace(shared_bytes=24 << 10),
}


@pytest.mark.parametrize("card", CARDS)
def test_sampling(card):
    with emulation.card(CARDS[card]):
        test_paths.test_sampling(VOCABULARY)
        test_paths.test_guidance_and_verification(VOCABULARY)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_runs_on_another_card_than_it_was_compiled_on(kernel, dtype):
    arrays = inputs(1, 1, 1500, dtype=dtype)
    with emulation.card(emulation.H100._replace(multiprocessors=3)):
        program = compiled(jaxops.attention, *arrays)
    expected, _ = oracle(*arrays)
    for multiprocessors in 1, 2, 3, 4, 132, 1000:
        with emulation.card(emulation.H100._replace(multiprocessors=multiprocessors)):
            assert_close(jax.block_until_ready(program(*arrays)), expected)
