"""`generate` and `stream`."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxops._generation.batch import Batch
from jaxops._generation.prompts import Prompt, listed
from jaxops._generation.reply import Completion
from jaxops._generation.settings import Settings
from jaxops._models import Model


def generate(model: Model, prompts: Prompt | Iterable[Prompt], **settings: Any) -> Any:
    """Continues one prompt, or a list of prompts of any lengths as one batch.

    Args:
        model: From `load`.
        prompts: A prompt is text or a list of token ids; with `chat`, also a list of
            {"role", "content"} messages. Token ids are always read as they are. Arrays, tuples
            and generators do for lists.

    Keyword Args:
        max_new_tokens: 256 by default. The cache's memory follows it and the prompt.
        temperature: 0, the default, takes the likeliest token.
        top_k, typical_p, top_p, min_p, temperature_last: See `filter_logits`; off by default.
        repetition_penalty, frequency_penalty, presence_penalty: See `apply_penalties`; off by
            default. The first counts the prompt and the reply, and the others only the reply.
        penalty_window: All three penalties count this many of the last tokens, the prompt's too.
        mirostat: 1 or 2 draws with that version of `mirostat`, after the filters, with `tau` and
            `eta` (or `mirostat_tau` and `mirostat_eta`). It needs a temperature above 0.
        seed: An integer, 0 by default, or a JAX key. Each row of a batch has its own draws.
        logit_bias: {token id: number} to add to the logits first; -inf bans a token.
        guidance_scale: Other than 1, steers away from `negative_prompt`; see `apply_guidance`.
        negative_prompt: One for all prompts, or a list with one for each. By default, or if it has
            no tokens, it is the prompt's last token.
        chat: Applies the model's chat template, with a text as the user's message. Without it,
            the spelling of a special token in a text stands for that token.
        stop: Strings that end a reply, and are left out of its text. They may hold special tokens.
        ignore_eos: Bans the model's end tokens.
        context_size: The most tokens in a prompt and its reply together; the model's by default.
        cache_dtype: Of keys and values: "f16" (the default), "bf16", "f32", "q8_0" (int8), or
            the dtype itself.
        draft: A smaller model with the same vocabulary, or "ngram", to propose tokens that `model`
            checks several at a time. It changes the speed and, near-ties apart, not the text.
        draft_tokens: How many to propose at a time. By default that follows how many are accepted
            and what they cost, down to none.
        threads: For decoding; 0 or less means every available CPU. By default, as `options` says.
        threads_batch: For reading prompts and checking drafts; `threads` by default.
        threads_draft: For the draft model's decoding; `threads` by default.
        threads_batch_draft: For its reading of several tokens; `threads_draft` by default.

    Returns:
        A `Completion`, or a list with one for each prompt.

    Raises:
        ValueError: A setting is out of range, a prompt is empty or longer than the context, or
            the draft has another vocabulary.
    """
    given, is_single = listed(prompts)
    batch = Batch(model, given, Settings.of(settings))
    for _ in batch.run(live=False):
        pass
    return batch.completions()[0] if is_single else batch.completions()


class Stream(Iterator[str]):
    """The pieces of a reply's text. Nothing is computed while no piece is asked for.

    An exception while it works, Ctrl-C's included, ends it: reading on raises RuntimeError.

    Attributes:
        completion: The whole reply, once the pieces have run out; None until then.
    """

    def __init__(self, batch: Batch) -> None:
        self.completion: Completion | None = None
        self._batch: Batch | None = batch
        self._steps = batch.run(live=True)
        self._given = 0
        self._has_failed = False

    def __next__(self) -> str:
        if self._has_failed:
            raise RuntimeError("the stream was interrupted by an exception, and cannot go on")
        try:
            return self._next_piece()
        except StopIteration:
            raise
        except BaseException:
            # It may have come between a program's taking of the cache and its return.
            self._has_failed = True
            self.close()
            raise

    def _next_piece(self) -> str:
        if self._batch is None:
            raise StopIteration
        reply = self._batch.replies[0]
        while self._given == len(reply.pieces):
            if reply.finish_reason:
                self.completion = self._batch.completions()[0]
                self.close()
                raise StopIteration
            next(self._steps)
        self._given += 1
        return reply.pieces[self._given - 1]

    def close(self) -> None:
        """Ends the stream, and frees its cache."""
        self._batch, self._steps = None, iter(())


def stream(model: Model, prompt: Prompt, **settings: Any) -> Stream:
    """Like `generate` for one prompt, but yields the text piece by piece as it is written.

    The pieces add up to the completion's text: none splits a character or begins a stop string
    that is then completed.
    """
    if isinstance(model, Model) and model.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it has no text to stream")
    given, is_single = listed(prompt)
    if given and not is_single:
        raise ValueError(f"stream takes one prompt, got a list of {len(given)}")
    return Stream(Batch(model, given or [[]], Settings.of(settings)))
