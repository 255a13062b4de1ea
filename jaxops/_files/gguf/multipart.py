"""A model in several GGUF files, named like model-00001-of-00003.gguf."""

import re
from pathlib import Path

from jaxops._files.gguf import container
from jaxops._files.gguf.container import Container, Value
from jaxops._files.tensors import Tensor

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", re.ASCII | re.DOTALL)


def names(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    match = _PART.fullmatch(name)
    if not match:
        return [name]
    return [f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def files(path: Path) -> list[Path]:
    return [path.with_name(name) for name in names(path.name)]


def is_first(name: str) -> bool:
    return names(name)[0] == name


def read(path: Path) -> Container:
    """The whole model, from any one of its files."""
    paths = files(path)
    metadata: dict[str, Value] = {}
    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(paths):
        if not part.exists():
            raise FileNotFoundError(f"{part} is missing: it is one of {len(paths)} parts")
        found = container.read(part)
        fields = found.fields(part.name)
        place = (
            fields.count("split.no", 0, least=0) + 1,
            fields.count("split.count", 0, least=0) or 1,
        )
        if place != (index + 1, len(paths)):
            raise ValueError(
                f"{part} is part {place[0]} of {place[1]}, but is not named so: "
                f"its name must end in -{place[0]:05}-of-{place[1]:05}.gguf"
            )
        if repeated := tensors.keys() & found.tensors.keys():
            raise ValueError(f"{part} repeats the tensor {min(repeated)!r:.80} of an earlier part")
        tensors |= found.tensors
        metadata = metadata or found.metadata
    return Container(
        {key: x for key, x in metadata.items() if not key.startswith("split.")}, tensors
    )
