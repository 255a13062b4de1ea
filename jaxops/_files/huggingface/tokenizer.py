"""Reads a folder's tokenizer and chat template."""

from pathlib import Path

from jaxops._files.fields import Fields, read_listing, read_text
from jaxops._files.huggingface import added_tokens, layout
from jaxops._text.tokenizer import Tokenizer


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
