"""A model as it is served: its names, its defaults, and the routes that generate nothing."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxops._engine import sizes
from jaxops._engine.engine import Engine
from jaxops._engine.settings import of_engine
from jaxops._models import Model
from jaxops._server import bodies, logprobs
from jaxops._server.errors import Refusal, blaming_the_client


class Service:
    """It knows nothing of HTTP, and any thread may use it.

    Args:
        names: What requests may call it. Replies have the first.
        settings: Those of its engine, and those that hold where a request gives none.
    """

    def __init__(self, model: Model, names: Sequence[str], settings: Mapping[str, Any]) -> None:
        assert model.tokenizer
        self.names, self.tokenizer = names, model.tokenizer
        shared = of_engine(settings)
        self.engine = Engine(model, **shared)
        self.sequences = settings.get("max_sequences") or sizes.DEFAULT_SEQUENCES
        made_for = model.config.context_size
        self.context_size = min(settings.get("cache_tokens") or made_for, made_for)
        own = {name: x for name, x in settings.items() if name not in shared}
        self.defaults = {"temperature": 1.0} | own
        self._created = int(time.time())

    def warm_up(self) -> None:
        """Compiles the steps of every size, which would else stall the first requests."""
        engine, last = self.engine, self.engine.model.config.vocab_size - 1
        fixed: dict[str, Any] = {"ignore_eos": True, "context_size": self.context_size}
        for token, length in enumerate((8, 64, 256, 512)):
            if length == 8 or length < self.context_size:
                prompt = [min(token, last)] * min(length, self.context_size)
                engine.generate(prompt, max_new_tokens=1, **fixed)
        for count in sorted({min(2**power, self.sequences) for power in range(13)}):
            engine.generate([[last]] * count, max_new_tokens=4, **fixed)
        with contextlib.suppress(ValueError):  # The first template and the first grammar are slow.
            engine.deltas("Hi", chat=True, regex="a", context_size=self.context_size).close()

    def check_name(self, name: str) -> None:
        if name and name not in self.names:
            message = f"there is no model {name!r:.80}; this server has {self.names[0]!r}"
            raise Refusal(404, "model_not_found", message, "model")

    def describe(self) -> dict[str, Any]:
        about = {"created": self._created, "owned_by": "jaxops", "max_model_len": self.context_size}
        return {"id": self.names[0], "object": "model"} | about

    def describe_tokenizer(self) -> dict[str, Any]:
        """lm-eval needs `eos_token`, even if only the model's settings name one."""
        ends = self.engine.model.config.end_tokens
        usual = {"eos_token": self.tokenizer.token_bytes.spelling(ends[0]) if ends else None}
        named = dict(self.tokenizer.named_tokens)
        return usual | named | {"chat_template": self.tokenizer.template}

    def tokenize(self, given: Any) -> dict[str, Any]:
        body, tokenizer = bodies.Tokenize.of(given), self.tokenizer
        text = body.content if body.prompt is None else body.prompt
        with blaming_the_client():
            if body.messages is not None:
                ids = tokenizer.encode_chat(
                    body.messages, tools=body.tools, template_arguments=body.chat_template_kwargs
                )
            elif text is not None:
                adds = body.add_special_tokens
                ids = tokenizer.encode(
                    text,
                    add_special_tokens=body.prompt is not None if adds is None else adds,
                    parse_special_tokens=body.parse_special,
                )
            else:
                raise ValueError("give a content, a prompt or messages")
        tokens = list(map(self._with_piece, ids)) if body.with_pieces else ids
        return {"tokens": tokens, "count": len(ids), "max_model_len": self.context_size}

    def _with_piece(self, token: int) -> dict[str, Any]:
        data = logprobs.bytes_of(self.tokenizer, token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    def detokenize(self, given: Any) -> dict[str, Any]:
        tokens, size = bodies.Detokenize.of(given).tokens, self.engine.model.config.vocab_size
        if strays := [token for token in tokens if not 0 <= token < size]:
            message = f"the token {strays[0]!s:.80} is outside the vocabulary of {size}"
            raise Refusal(400, "invalid_value", message, "tokens")
        text = self.tokenizer.decode(tokens, skip_special_tokens=False)
        return {"content": text, "prompt": text}  # For the clients of llama-server, and of vLLM.
