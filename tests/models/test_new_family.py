"""The docs' example of a family, with a norm and an activation that no other has."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._models.saving import save_gguf
from tests.devices.support import make_mesh
from tests.models import tiny
from tests.support import assert_close, f64
from tests.test_docs import examples

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def family(pytestconfig):
    names = {"__name__": "example"}
    exec(examples(pytestconfig.rootpath / "docs/adding-a-family.md"), names)
    yield names["Example"]
    names["Example"].model_types = names["Example"].architectures = []


def first_logits(weights, token):
    """In float64. A first token attends to itself alone."""

    def tensor(name):
        return f64(weights[name])

    def norm(x, at):
        standard = (x - x.mean()) / np.sqrt(x.var() + 1e-3)
        return standard * tensor(f"{at}.weight") + tensor(f"{at}.bias")

    h = tensor("model.embed_tokens.weight")[token]
    for at in "model.layers.0", "model.layers.1":
        values = tensor(f"{at}.self_attn.v_proj.weight") @ norm(h, f"{at}.input_layernorm")
        h += tensor(f"{at}.self_attn.o_proj.weight") @ np.repeat(values.reshape(2, 8), 2, 0).ravel()
        x = tensor(f"{at}.mlp.up_proj.weight") @ norm(h, f"{at}.post_attention_layernorm")
        h += tensor(f"{at}.mlp.down_proj.weight") @ np.maximum(x, 0) ** 2
    return tensor("lm_head.weight") @ norm(h, "model.norm")


def test_it_works_in_both_formats_and_on_a_mesh(family, tmp_path):
    weights = {key: x for key, x in tiny.tensors("llama").items() if "gate" not in key}
    norms = [key.replace("weight", "bias") for key in weights if "norm" in key]
    weights |= {key: tiny.draw(key, (32,)) for key in norms}
    folder = tiny.write(
        tmp_path, "llama", weights=weights, model_type="example", hidden_act="relu2"
    )
    save_gguf(folder, tmp_path / "f32.gguf", "f32")
    expected = first_logits(weights, 7)
    for source, mesh in (folder, None), (tmp_path / "f32.gguf", make_mesh(model=2)):
        model = jaxops.load(source, mesh=mesh)
        logits, _ = model([[7]], model.init_cache(1, 8, dtype=jnp.float32))
        assert_close(np.asarray(logits)[0, 0], expected, 1e-4)
    del family.architectures  # Or it would pass for its parent.
    with pytest.raises(ValueError, match="GGUF has no architecture for 'example'"):
        save_gguf(folder, tmp_path / "other.gguf", "f32")
    packed = jaxops.load(folder, quantize="q8_0")
    assert jaxops.generate(packed, [[7]], max_new_tokens=1)[0].tokens == [expected.argmax()]
