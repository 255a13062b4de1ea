"""Drafts with a smaller model."""

import numpy as np

from jaxops._generation.runner import Runner
from jaxops._generation.speculation.estimate import Estimate
from jaxops._generation.transcript import Transcript, shared_length
from jaxops._models import Model

_MAX_PADDING = 128  # Models of one family pad the same vocabulary to different sizes.


def check_vocabulary(target: Model, draft: Model) -> None:
    ours, theirs = target.tokenizer, draft.tokenizer
    sizes = draft.config.vocab_size, target.config.vocab_size
    if abs(sizes[0] - sizes[1]) > (_MAX_PADDING if ours and theirs else 0):
        raise ValueError("the draft's vocabulary has {} tokens, and the model's {}".format(*sizes))
    if not ours or not theirs or ours.definition == theirs.definition:
        return
    for token in sorted(ours.spellings.keys() & theirs.spellings.keys()):
        if ours.spellings[token] != theirs.spellings[token]:
            raise ValueError(
                f"the draft has another vocabulary: its token {token} is "
                f"{theirs.spellings[token]!r}, and the model's is {ours.spellings[token]!r}"
            )


class ModelDrafter:
    """It draws with the target's settings and random numbers, so that the two tend to agree."""

    guessed_cost = 0.25

    def __init__(self, runner: Runner, longest: int) -> None:
        self._runner, self._longest = runner, longest
        self._rate = Estimate(0.75, guess_weight=2)
        self.runners: tuple[Runner, ...] = (runner,)

    def chances(self, transcript: Transcript) -> np.ndarray:
        return np.full((transcript.batch, self._longest), self._rate.value).cumprod(axis=1)

    def propose(self, transcript: Transcript, lengths: np.ndarray) -> list[list[int]]:
        runner, longer, active = self._runner, transcript, lengths > 0
        # It is behind after plain steps or a wholly accepted draft, and always if it is recurrent.
        if runner.unread(transcript, active).max() > 1:
            while (logits := runner.read_chunk(transcript, active)) is None:
                pass
            longer, lengths = runner.draw(logits, transcript, active), lengths - 1
        if lengths.max() > 0:
            longer = runner.decode(longer, lengths, undoable=True)
        return longer.since(transcript)

    def learn(
        self, transcript: Transcript, drafts: list[list[int]], drawn: list[list[int]]
    ) -> None:
        self._runner.rewind(transcript.lengths - 1)
        self._rate.fade(max(map(len, drawn)))
        for draft, tokens in zip(drafts, drawn, strict=True):
            right = shared_length(draft, tokens)
            self._rate.add(right, samples=min(right + 1, len(draft), len(tokens)))
