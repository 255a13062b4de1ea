"""Gemma 4's text: Gemma 3's, with inputs for each layer, shared caches, and perhaps experts."""

import dataclasses
from operator import attrgetter
from typing import Any

from jaxops._files.fields import MAX_HEAD_DIM
from jaxops._models.blocks import (
    MLP,
    Attention,
    ExpertsBesideMLP,
    Gain,
    GatedInput,
    LayerInputs,
    NoNorm,
    Router,
)
from jaxops._models.families import (
    Config,
    Description,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    expert_names,
    gemma3,
    llama,
    without,
)
from jaxops._models.huggingface.keys import FULL, SLIDING

_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_TRAITS: dict[str, Any] = {"scale": 1.0, "value_norm": True}
_SHARED, _INPUTS = "attention.shared_kv_layers", "embedding_length_per_layer_input"


def _sharing(blocks: list[Attention], count: int) -> list[Attention]:
    """The last `count` layers borrow keys and values."""
    first = len(blocks) - count
    lenders = {block.window: index for index, block in enumerate(blocks[:first])}
    for index, block in enumerate(blocks[first:], first):
        if (lender := lenders.get(block.window)) is None:
            raise ValueError(f"layer {index} shares keys and values, but none of its type has any")
        blocks[lender] = dataclasses.replace(blocks[lender], sharing="lends")
        blocks[index] = dataclasses.replace(block, sharing="borrows", keys_are_values=False)
    return blocks


def _with_experts(mlp: MLP, size: int, router: Router) -> MLP:
    traits: dict[str, Any] = vars(mlp) | {"size": size, "shared_size": mlp.size}
    return ExpertsBesideMLP(router=router, **traits)


def _config(keys: JsonKeys | GgufKeys, *steps: list, inputs: int, has_gain: bool = True) -> Config:
    gate = GatedInput(NoNorm(), inputs, "gelu_tanh", post_norm=keys.norm("post_norm"))
    source = LayerInputs(keys.norm("per_layer_proj_norm"), inputs) if inputs else None
    gain = Gain(NoNorm()) if has_gain else None
    return keys.config(*steps, gate if inputs else None, gain, layer_inputs=source)


def _attention(keys: JsonKeys, index: int, kind: str) -> Attention:
    is_one = kind == FULL and keys.flag("attention_k_eq_v")
    own = {"head_dim": keys.get("global_head_dim", 512)} if kind == FULL else {}
    if is_one and keys.get("num_global_key_value_heads"):
        own["num_key_value_heads"] = keys.get("num_global_key_value_heads")
    if "per_layer_config" in keys.values:
        listed = keys.section("per_layer_config")
        key = next((x for x in listed.values if x == str(index).zfill(len(x))), "")
        own = listed.section(key).values
        if not own.keys() <= {"head_dim", "num_key_value_heads"}:
            listed.expect(key)
    view, traits = gemma3.of_type(keys, kind).changed(**own), gemma3.attention_traits(keys)
    traits |= _TRAITS | llama.biases(keys)
    return view.attention(window=gemma3.window(keys, kind), keys_are_values=is_one, **traits)


class Gemma4(gemma3.Gemma3):
    model_types = ["gemma4_text", "gemma4"]
    architectures = ["gemma4"]
    class_name = "Gemma4ForCausalLM"
    defaults = {
        **gemma3.Gemma3.defaults, "vocab_size": 262144, "num_hidden_layers": 30,
        "sliding_window": 512, "hidden_size_per_layer_input": 256,
    }  # fmt: skip
    json_limits = {
        **without(gemma3.Gemma3.json_limits, "per_layer_config"),
        "use_bidirectional_attention": (False, "vision"),
        "rope_scaling": (),
    }
    names = {
        **gemma3.Gemma3.names,
        **expert_names("experts"),
        "per_layer_token_embd": "model.embed_tokens_per_layer.*",
        "per_layer_model_proj": "model.per_layer_model_projection.*",
        "per_layer_proj_norm": "model.per_layer_projection_norm.*",
        "inp_gate": "per_layer_input_gate.*",
        "proj": "per_layer_projection.*",
        "post_norm": "post_per_layer_input_norm.*",
        "layer_output_scale": "layer_scalar",
        "ffn_gate_inp": "router.proj.*",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2.*",
        **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}.*" for n in (1, 2)},
    }
    spare = r"attn[._]([kv]|[kv]_proj|[kv]_norm)\."  # Of layers that borrow.
    not_linear = ()
    has_rope_tensors = True

    def from_json(self, keys: JsonKeys) -> Config:
        keys = keys.changed(rope_parameters=keys.get("rope_parameters", _ROPES))
        kinds = [*keys.periodic(gemma3.PERIOD, SLIDING)[:-1], FULL]
        shared = keys.count("num_kv_shared_layers", 0, least=0, most=len(kinds))
        blocks = _sharing([_attention(keys, *layer) for layer in enumerate(kinds)], shared)
        size, is_double = keys.count("intermediate_size"), keys.flag("use_double_wide_mlp")
        sizes = [2 * size if is_double and x.sharing == "borrows" else size for x in blocks]
        mlps = [keys.mlp(size, **gemma3.mlp_traits(keys)) for size in sizes]
        if keys.flag("enable_moe_block"):
            router = Router(keys.count("num_experts"), keys.count("top_k_experts"))
            mlps = [_with_experts(mlp, keys.count("moe_intermediate_size"), router) for mlp in mlps]
        inputs = keys.count("hidden_size_per_layer_input", 0, least=0)
        return gemma3.scaled(_config(keys, blocks, mlps, inputs=inputs), keys.scale(gemma3.CAP, 0))

    def from_gguf(self, keys: GgufKeys) -> Config:
        blocks = keys.attentions(windows=keys.windows(), **gemma3.attention_traits(keys), **_TRAITS)
        local, mlps = keys.count("attention.key_length_swa", keys.head_dim, most=MAX_HEAD_DIM), []
        keys.fields.expect(keys.key("rope.dimension_count_swa"), local)
        for layer, block in enumerate(blocks):
            is_one = not keys.has("attn_v.weight", "attn_qkv.weight", layer=layer)
            sizes = {"head_dim": local, "rope": None} if block.window else {}
            block = dataclasses.replace(block, keys_are_values=is_one, **sizes)
            blocks[layer] = gemma3.with_local_rope(keys, block)
            mlps.append(keys.mlp(layer, **gemma3.mlp_traits(keys)))
            if keys.has("ffn_gate_inp.weight", layer=layer):
                mlps[-1] = _with_experts(mlps[-1], keys.experts(layer=layer).size, keys.router())
        blocks = _sharing(blocks, keys.count(_SHARED, 0, least=0, most=len(blocks)))
        inputs, has_gain = keys.count(_INPUTS, 0, least=0), keys.has("layer_output_scale.weight")
        cap = keys.scale(gemma3.CAP, 0 if keys.key(gemma3.CAP) in keys.fields.values else 30.0)
        return gemma3.scaled(_config(keys, blocks, mlps, inputs=inputs, has_gain=has_gain), cap)

    def to_gguf(self, file: Description) -> None:
        blocks, inputs = list(filter(None, file.config.each(Attention))), file.config.layer_inputs
        own = [block for block in blocks if block.sharing != "borrows"]
        if own != blocks and [bool(block.window) for block in own[-2:]] != [True, False]:
            file.refuse("shared layers that do not follow one with a window and one without")
        local = next((block.head_dim for block in blocks if block.window), 0)
        if not (local and "rope_freqs.weight" in file.tensors):
            file.refuse("no sliding layers, or no proportional RoPE in the others")
        file.keys.setdefault(gemma3.CAP, 0.0)
        file.list_windows()
        file.list_kv_heads()
        gemma3.describe_local_rope(file)
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            file.keys[f"{key}_swa"] = local
        file.keys |= {_SHARED: len(blocks) - len(own), _INPUTS: inputs.size if inputs else 0}
        dense_size = attrgetter("shared_size" if file.experts else "size")
        file.keys["feed_forward_length"] = file.each(MLP, dense_size)

    def to_json(self, file: JsonDescription) -> None:
        super().to_json(file)
        blocks, inputs = list(filter(None, file.config.each(Attention))), file.config.layer_inputs
        local = next((block for block in blocks if block.window), file.attention)
        sizes = [x.shared_size if file.experts else x.size for x in file.blocks(MLP)]
        del file.keys["query_pre_attn_scalar"]
        file.keys |= {
            "head_dim": local.head_dim,
            "num_key_value_heads": local.kv_heads,
            "global_head_dim": file.attention.head_dim,
            "num_global_key_value_heads": file.attention.kv_heads,
            "attention_k_eq_v": file.attention.keys_are_values,
            "num_kv_shared_layers": sum(block.sharing == "borrows" for block in blocks),
            "intermediate_size": sizes[0],
            "use_double_wide_mlp": sizes[-1] != sizes[0],
            "hidden_size_per_layer_input": inputs.size if inputs else 0,
            "vocab_size_per_layer_input": file.config.vocab_size,
            "enable_moe_block": bool(file.experts),
        }
        if file.experts:
            file.keys["top_k_experts"] = file.keys.pop("num_experts_per_tok")


class Gemma4Unified(Gemma4):
    """The same text, beside another way of taking images and sound."""

    model_types = ["gemma4_unified_text", "gemma4_unified"]
    architectures = ["gemma4"]
    class_name = "Gemma4UnifiedForCausalLM"
    defaults = {**Gemma4.defaults, "max_position_embeddings": 262144, "sliding_window": 1024}

    def from_json(self, keys: JsonKeys) -> Config:
        return super().from_json(
            keys.changed(hidden_size_per_layer_input=0, enable_moe_block=False)
        )
