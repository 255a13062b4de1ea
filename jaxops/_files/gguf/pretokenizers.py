"""The rules that cut text into pieces before byte-level BPE. GGUF stores only their names."""

from typing import Any, NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces of the one before.
    whole_pieces: bool = False  # A piece that is a token is taken without merging.
    adds_bos: bool = False  # Unless the file says otherwise.


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+"
_MARKED_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _gpt4(words: str, digits: int, after_signs: str = r"\r\n", no_signs: str = "") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}\p{{N}}{no_signs}]+[{after_signs}]*"
    return (rf"{words}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|{_SPACES}",)


# The first name of each is the one that is written.
_NAMES = {
    "gpt-2 phi-2 mpt olmo granite-docling": Rule((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Rule((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Rule(
        _gpt4(_WORDS, 3), whole_pieces=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Rule(_gpt4(_WORDS, 3)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Rule(_gpt4(_WORDS, 1)),
    "qwen35": Rule(_gpt4(_MARKED_WORDS, 1, no_signs=r"\p{M}")),
    "gpt-4o llama4": Rule(_gpt4(f"(?:{_CASED_WORDS})(?i:{_CONTRACTIONS})?", 3, r"\r\n/")),
    "tekken pixtral": Rule(_gpt4(_CASED_WORDS, 1, r"\r\n/"), whole_pieces=True, adds_bos=True),
    "deepseek-coder": Rule(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        )
    ),
    "default": Rule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
RULES = {name: rule for names, rule in _NAMES.items() for name in names.split()}

BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def pre_tokenizer(rule: Rule) -> dict[str, Any]:
    """The rule as `tokenizer.json` has it."""
    return {"type": "Sequence", "pretokenizers": [*map(split, rule.patterns), BYTE_LEVEL]}


def split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
