"""The tokens that end a reply by their spelling alone. Files often fail to list them."""

from collections.abc import Iterable

# These are llama.cpp's. What starts the next file of a repository ends the present one.
TURN_ENDS = frozenset(
    """
    </s> <eos> [EOS] <EOT> _<EOT> [EOT] <|eot|> <|eot_id|> <|eom_id|> <|end|> <|im_end|>
    <|ifm|im_end|> <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> <turn|>
    <|return|> <|call|> <|calls|> <|flush|> <|tool_response> [e~[ <｜end▁of▁sentence｜>
    """.split()  # noqa: SIM905
)
INFILL_ENDS = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
SPELLINGS = TURN_ENDS.union(*INFILL_ENDS.values())
# In a vocabulary that has one of the others, these come in the middle of a reply. There </s> is
# the tag of HTML.
_UNLESS = {"<|end|>": {"<|return|>", "<|flush|>"}, "</s>": {"<|tool_response>", "<end_of_turn>"}}


def spelled(vocabulary: Iterable[tuple[int, str]]) -> list[int]:
    found = {text: index for index, text in vocabulary if text in SPELLINGS}
    return sorted(
        index for text, index in found.items() if found.keys().isdisjoint(_UNLESS.get(text, ()))
    )
