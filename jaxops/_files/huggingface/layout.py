"""The files of a model's folder."""

import fnmatch
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxops._files.fields import Fields, read_listing

ADAPTER_SETTINGS, ADAPTER_WEIGHTS = ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
)
# Each says that the weights alone are not the model.
REFUSED = {
    "hadamard_packing.json": "rotated weights are not supported",
    ADAPTER_SETTINGS: "give an adapter as `lora`, beside its base model. If it has been merged "
    "into these weights, load a copy of the folder without this file",
}
# Beside a model that also takes images, these may hold the chat template.
PROCESSOR_SETTINGS = "chat_template.json", "processor_config.json"
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    *PROCESSOR_SETTINGS,
)
_SETTINGS = *REFUSED, "config.json", "generation_config.json", "hf_quant_config.json", *_TOKENIZER
_OTHER_TEMPLATES = "additional_chat_templates/*.jinja"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def files(folder: Path) -> Iterator[Path]:
    """All that a load reads or looks for. The index is read only after it has been yielded."""
    yield from (folder / name for name in (*_SETTINGS, SINGLE))
    yield from other_templates(folder)
    if not (folder / SINGLE).is_file():
        yield folder / INDEX
        if (folder / INDEX).is_file():
            yield from weights(folder)


def own_files(folder: Path) -> list[str]:
    """The names of all that a load may take for part of a model."""
    others = (path.relative_to(folder).as_posix() for path in other_templates(folder))
    listed = shards(folder / INDEX) if (folder / INDEX).is_file() else []
    weights = (name for name in listed if name.endswith(".safetensors"))
    return list(dict.fromkeys([*_SETTINGS, SINGLE, INDEX, *others, *weights]))


def check_adapter(place: str, names: Collection[str]) -> None:
    for name in ADAPTER_FILES:
        if name not in names:
            is_pickled = name == ADAPTER_WEIGHTS and "adapter_model.bin" in names
            why = (
                "; adapter_model.bin is a pickle, which can run code, and is not read" * is_pickled
            )
            raise FileNotFoundError(f"{place} has no {name}{why}")


def is_setting(name: str) -> bool:
    return name in _SETTINGS or is_of_tokenizer(name)


def is_of_tokenizer(name: str) -> bool:
    return name in _TOKENIZER or fnmatch.fnmatchcase(name, _OTHER_TEMPLATES)


def other_templates(folder: Path) -> list[Path]:
    return sorted(folder.glob(_OTHER_TEMPLATES))


def weights(folder: Path) -> list[Path]:
    """The safetensors files, all of which are there."""
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}")
    names = shards(folder / INDEX)
    if missing := set(names) - {path.name for path in folder.iterdir() if path.is_file()}:
        raise FileNotFoundError(f"{folder} has no {min(missing)!r:.80}, which {INDEX} names")
    return [folder / name for name in names]


def shards(index: Path) -> list[str]:
    listed = Fields.parse(index, read_listing(index)).section("weight_map").values.values()
    for name in listed:
        if not isinstance(name, str) or "/" in name:
            raise ValueError(f"{INDEX} names {name!r:.80}, which is not a file in its own folder")
    return sorted(set(listed))
