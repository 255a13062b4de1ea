import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.devices.support import collectives, make_mesh
from tests.files import samples
from tests.models import tiny
from tests.support import assert_close, compiled, kernels_in

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOKENS = np.stack([tiny.TOKENS, tiny.TOKENS[::-1]])
PROMPTS = [[1, 5, 9, 5, 9, 5], [7], [3, 4, 3, 4]]


def logits_of(model, tokens=TOKENS):
    return model(tokens, model.init_cache(*tokens.shape, dtype=jnp.float32))[0]


def bytes_on_a_device(tree):
    return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return samples.wide(tmp_path_factory.mktemp("wide"), "hybrid-experts")


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("llama3", {"data": 2, "model": 2}),
        ("qwen3", {"model": 2, "other": 2, "kind": AxisType.Auto}),
        ("hybrid-rope", {"model": 2}),
        ("hybrid-experts", {"model": 2, "data": 2, "kind": AxisType.Auto}),
        ("mamba2", {"model": 4}),
        ("hybrid", {"data": 2}),
        *((name, {"model": 2}) for name in ("qwen3.5-experts", "gemma4", "gemma4-experts", "lfm2")),
        *((name, {"model": 2}) for name in ("gpt-oss", "nemotron-experts", "phi3")),
    ],
)
def test_logits_match_transformers(tmp_path, name, axes):
    model = jaxops.load(tiny.write(tmp_path, name), mesh=make_mesh(**axes))
    cache = model.init_cache(2, 20, dtype=jnp.float32)
    first, cache = model(np.stack([tiny.TOKENS[:10]] * 2), cache, lengths=[10, 9])
    rest = np.stack([np.append(tiny.TOKENS[10:], 0), tiny.TOKENS[9:]])
    second, cache = model(rest, cache, lengths=[9, 10])
    for row, (a, b) in enumerate(zip(np.asarray(first), np.asarray(second), strict=True)):
        assert_close(np.concatenate([a[: 10 - row], b[: 9 + row]]), tiny.logits(name), 1e-4)
    np.testing.assert_array_equal(cache.lengths, [19, 19])


@pytest.mark.parametrize("mix", ["q4_0", "nvfp4"])
def test_quantised_logits_match_one_device(wide, mix):
    split = jaxops.load(wide, quantize=mix, mesh=make_mesh(model=2))
    # The kernels round their inputs to int8, where the order of a sum can tip one.
    assert_close(logits_of(split), logits_of(jaxops.load(wide, quantize=mix)), 5e-3)


def test_a_device_holds_its_share_and_only_activations_travel(wide):
    whole, done = jaxops.load(wide, quantize="q8_0"), []
    mesh = make_mesh(data=2, model=2)
    with jax.set_mesh(mesh):
        split = jaxops.load(wide, quantize="q8_0", mesh=mesh, progress=done.append)
        cache = split.init_cache(2, 64)
        program = compiled(lambda model, cache: model(TOKENS, cache), split, cache)
    assert done == sorted(done) and done[-1] == 1
    assert bytes_on_a_device(split) < 0.52 * bytes_on_a_device(whole)
    assert bytes_on_a_device(cache) < 0.26 * bytes_on_a_device(whole.init_cache(2, 64))

    kernels = {"embed", "linear", "fused_linear", "expert_linear", "paged_attention"}
    kernels |= {"paged_kv_cache_write", "causal_conv1d", "mamba_chunk_scan"}
    assert kernels <= set(kernels_in(program))
    *others, (last, logits) = collectives(program)
    assert (last, np.prod(logits)) == ("all-gather", 19 * whole.config.vocab_size)
    # Mamba's B and C, and a number for its norm; a sum after the embedding and each block.
    sizes = sorted((kind, np.prod(shape)) for kind, shape in others)
    b_and_c = 19 * 2 * whole.config.blocks[0].state_size
    assert sizes == [
        ("all-gather", 19 * 2),
        ("all-gather", b_and_c),
        *[("all-reduce", 19 * 256)] * 5,
    ]


def test_data_parallel_needs_no_collective(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "hybrid"), mesh=make_mesh(data=2))
    program = compiled(lambda model: model(TOKENS)[0], model)
    assert not collectives(program)
    assert program(model).addressable_data(0).shape == (1, 19, tiny.VOCAB)


def test_a_vocabulary_need_not_divide_and_gradients_are_whole(tmp_path):
    weights = {name: x[:47] if len(x) == 48 else x for name, x in tiny.tensors("llama").items()}
    folder = tiny.write(tmp_path, "llama", weights=weights, vocab_size=47)
    tokens = np.int32([[46, 45, 0, 23, 24], [0, 1, 2, 3, 46]])

    @jax.jit
    def run(model):
        def loss(model):
            logits = logits_of(model, tokens)
            return jnp.sum(jnp.sin(logits)), logits

        gradient, logits = jax.grad(loss, has_aux=True)(model)
        weights, [down] = gradient.weights, tiny.block(gradient, 0, 1)["output"].matrices
        return logits, weights.blocks[0][0][0], down, weights.norm

    split = jaxops.load(folder, mesh=make_mesh(data=2, model=2))
    for actual, expected in zip(run(split), run(jaxops.load(folder)), strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(("name", "devices"), [("hybrid-experts", 2), ("mamba2", 4)])
@pytest.mark.slow
def test_a_step_of_training_matches_one_device(tmp_path, name, devices):
    @jax.jit
    def step(model):
        gradient = jax.grad(lambda model: jnp.mean(jnp.sin(3 * logits_of(model))))(model)
        return logits_of(jax.tree.map(jnp.subtract, model, gradient)) - logits_of(model)

    folder = tiny.write(tmp_path, name)
    split, whole = jaxops.load(folder, mesh=make_mesh(model=devices)), jaxops.load(folder)
    assert_close(step(split), step(whole), 1e-3)


def test_the_leaves_of_shares_do_not_fit_the_whole_model(tmp_path):
    folder = tiny.write(tmp_path, "hybrid")
    split, whole = jaxops.load(folder, mesh=make_mesh(model=2)), jaxops.load(folder)
    pairs = zip(jax.tree.leaves(split), jax.tree.leaves(whole), strict=True)
    assert any(x.shape != y.shape for x, y in pairs)


def generated(model, prompts=PROMPTS, count=9, **settings):
    completions = jaxops.generate(model, prompts, max_new_tokens=count, ignore_eos=True, **settings)
    return [completion.tokens for completion in completions]


def test_guided_sampling_matches_one_device(tmp_path):
    folder, settings = tiny.write(tmp_path, "llama"), {"guidance_scale": 2.0, "temperature": 0.7}
    split = jaxops.load(folder, mesh=make_mesh(AxisType.Auto, data=4))
    assert generated(split, **settings) == generated(jaxops.load(folder), **settings)


@pytest.mark.parametrize("length", [2, None])
def test_rejected_drafts_leave_every_device(tmp_path, length):
    folder, mesh = tiny.write(tmp_path / "target", "hybrid"), make_mesh(data=2, model=2)
    draft = jaxops.load(tiny.write(tmp_path / "draft", "mamba2"), mesh=mesh)
    split = jaxops.load(folder, mesh=mesh)
    actual = generated(split, temperature=1.0, draft=draft, draft_tokens=length)
    assert actual == generated(jaxops.load(folder), temperature=1.0)


def test_a_cache_grows_where_it_is(tmp_path, monkeypatch):
    folder = tiny.write(tmp_path, "granite", max_position_embeddings=999)
    expected = generated(jaxops.load(folder), [[1, 2]], 520)
    monkeypatch.setattr("jaxops._engine.sizes._FIRST_LENGTH_ON_KERNELS", 512)
    assert generated(jaxops.load(folder, mesh=make_mesh(model=2)), [[1, 2]], 520) == expected


def test_what_does_not_divide_is_refused(tmp_path, wide):
    folder = tiny.write(tmp_path, "hybrid")
    with pytest.raises(ValueError, match=r"4 does not divide the 2 KV heads; .* can be 1, 2$"):
        jaxops.load(folder, mesh=make_mesh(model=4))
    with pytest.raises(ValueError, match=r"columns of blk.* into q4_k blocks of 256; .* be 1$"):
        jaxops.load(wide, quantize="q4_k_m", mesh=make_mesh(model=2))
    with pytest.raises(ValueError, match="2 does not divide a batch of 3; the batch can be 2, 4"):
        jaxops.load(folder, mesh=make_mesh(data=2))(np.zeros((3, 1), int))
    with pytest.raises(ValueError, match=r"an axis 'data' or 'model', got \('x',\)"):
        jaxops.load(folder, mesh=make_mesh(x=2))
    with pytest.raises(ValueError, match=r"mesh must be a jax\.sharding\.Mesh, got int"):
        jaxops.load(folder, mesh=2)


def test_a_request_goes_where_its_prefix_is(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "llama"), mesh=make_mesh(data=2))
    engine, prompts = jaxops.Engine(model, max_sequences=2), [[token] * 60 for token in (3, 4)]
    engine.generate(prompts, max_new_tokens=1)
    for prompt in prompts:
        assert engine.generate(prompt, max_new_tokens=1).stats["cached_tokens"] == 32
