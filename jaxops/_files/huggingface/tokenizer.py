"""Reads and writes a folder's tokenizer and chat template."""

from pathlib import Path

import tokenizers

from jaxops._files.fields import Fields, read_listing, read_text
from jaxops._files.huggingface import added_tokens, layout, writing
from jaxops._text.named_templates import NAMED_TEMPLATES
from jaxops._text.tokenizer import Tokenizer, frame


def read(folder: Path) -> Tokenizer | None:
    if not (folder / "tokenizer.json").exists():
        return None
    settings = Fields.read(folder / "tokenizer_config.json", optional=True)
    lists = added_tokens.read(folder, settings)
    definition, template = read_listing(folder / "tokenizer.json"), _template(folder, settings)
    tokenizer = Tokenizer(definition, template, tuple(sorted(lists.named.items())))
    return added_tokens.added_to(tokenizer, lists)


def _template(folder: Path, settings: Fields) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    for name in layout.PROCESSOR_SETTINGS:
        if settings.get("chat_template") is None:
            settings = Fields.read(folder / name, optional=True)
    template = settings.get("chat_template")
    if template is None or isinstance(template, str):
        return template
    if (default := listed_templates(settings).get("default")) is None:
        settings.refuse("chat_template", "a template, or a list with one named 'default'")
    return default


def listed_templates(settings: Fields) -> dict[str, str]:
    """By their names, where `tokenizer_config.json` has several."""
    listed, found = settings.get("chat_template"), {}
    for entry in listed if isinstance(listed, list) else []:
        match entry:
            case {"name": str(name), "template": str(text)}:
                found[name] = text
    return found


def write(folder: Path, tokenizer: Tokenizer) -> None:
    definition = tokenizers.Tokenizer.from_str(tokenizer.definition).to_str()
    (folder / "tokenizer.json").write_text(definition, "utf-8")
    # Any other class would put its own rules in the place of those of the definition.
    settings = dict(tokenizer.named_tokens) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    writing.settings(folder / "tokenizer_config.json", settings)
    if (template := tokenizer.template) is None:
        return
    template = NAMED_TEMPLATES.get(template.strip(), template)
    bos = "".join(map(tokenizer.token_bytes.spelling, frame(tokenizer)[0]))
    if tokenizer.follows_llama_cpp and bos not in template and "bos_token" not in template:
        template = "{{ bos_token }}" + template
    (folder / "chat_template.jinja").write_text(template, "utf-8")


def id_of(tokenizer: Tokenizer, name: str) -> int | None:
    """That of a named token, such as "bos_token"."""
    return tokenizer.special_tokens.get(dict(tokenizer.named_tokens).get(name, ""))
