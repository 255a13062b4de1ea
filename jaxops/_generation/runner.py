"""One model with its cache, which follows a transcript."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops._core import compiling, options
from jaxops._generation import mesh, programs
from jaxops._generation.sampler import Sampler
from jaxops._generation.settings import Threads
from jaxops._generation.stopwatch import Stopwatch
from jaxops._generation.transcript import Transcript
from jaxops._models import Cache, Model
from jaxops._models import cache as caches
from jaxops._models.blocks import Experts, Room

# Each size is one more program to compile; each gap between two is padding to compute.
_CHUNK_SIZES = (2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512)
_MAX_CHUNK_TOKENS = 2048  # Over the whole batch. It bounds the activations' memory.
_MAX_DENSE_CHUNK = 256  # Only experts gain from longer ones, since each sees few of the tokens.


def next_chunk(unread: int, rows: int, has_experts: bool) -> tuple[int, int]:
    """The size of the next chunk, and the tokens left after it, which fill whole chunks."""
    longest = min(_MAX_CHUNK_TOKENS // rows, _CHUNK_SIZES[-1] if has_experts else _MAX_DENSE_CHUNK)
    sizes = [size for size in _CHUNK_SIZES if size <= longest] or [1]
    later = (unread - 1) // sizes[-1] * sizes[-1]
    return next(size for size in sizes if size >= unread - later), later


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the target's runner and the draft's have in common.

    Attributes:
        agreed: Gives every process the first one's arrays.
        undo_depth: The most tokens that are ever taken back after a draft.
        verified: The most drafted tokens that one pass checks.
    """

    sampler: Sampler
    stopwatch: Stopwatch
    agreed: Callable[[Any], Any]
    kv_dtype: DTypeLike
    undo_depth: int
    verified: int


class Runner:
    """Its cache holds a beginning of each row of the transcript, and never the last token."""

    def __init__(self, model: Model, threads: Threads, setup: Setup) -> None:
        # Without its tokenizer, a model shares programs with others of its architecture.
        self._model = dataclasses.replace(model, tokenizer=None)
        self._threads = threads
        # A stream compiles as it is read, which may be after the caller's block of options.
        self._options = dataclasses.asdict(options.current())
        self._setup = setup
        self._cache: Cache
        self._capacity = 0
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self.held = np.zeros(0, np.int32)
        self._furthest: Any = 0  # The most that each row held before it was last rewound.

    def resume(self, transcript: Transcript, shared: np.ndarray) -> None:
        """Turns to a new transcript, whose rows begin with `shared` tokens of the last one."""
        if self._capacity and self._can_rewind(shared):
            self.rewind(shared)
        else:
            self._capacity, self.held, self._furthest = 0, np.zeros_like(shared), 0
        self.make_room(transcript)

    def _can_rewind(self, lengths: np.ndarray) -> bool:
        """A recurrent state cannot go back at all, and a sliding window only a little."""
        furthest = np.maximum(self._furthest, self.held) + self._setup.undo_depth
        is_near = furthest - lengths <= caches.reach(self._cache)
        return bool((is_near | (lengths >= self.held)).all())

    def make_room(self, transcript: Transcript) -> None:
        rows, capacity = transcript.tokens.shape
        if capacity == self._capacity:
            return
        self._programs = {}
        with self._setup.stopwatch.paused():
            if self._capacity:
                grow = self._compiled(caches.grown, None, self._cache, in_place=False, to=capacity)
                self._cache = grow(self._cache)
            else:
                setup = self._setup
                room = Room(rows, capacity, setup.kv_dtype, setup.undo_depth, setup.verified)
                start = self._compiled(programs.start, None, self._model, room=room)
                self._cache = start(self._model)
        self._capacity = capacity

    def rewind(self, lengths: np.ndarray) -> None:
        """Keeps at most `lengths` tokens of each row."""
        self._furthest = np.maximum(self._furthest, self.held)
        self.held = np.minimum(self.held, lengths)

    def unread(self, transcript: Transcript, active: np.ndarray) -> np.ndarray:
        return np.where(transcript.in_every_row(active), transcript.lengths - self.held, 0)

    def read_chunk(self, transcript: Transcript, active: np.ndarray) -> Array | None:
        """Reads on in the `active` prompts. They all end in one chunk, which gives their logits."""
        unread = self.unread(transcript, active)
        has_experts = any(self._model.config.each(Experts))
        size, later = next_chunk(int(unread.max()), len(unread), has_experts)
        lengths = np.maximum(unread - later, 0)
        places = np.minimum(self.held[:, None] + np.arange(size), self._capacity - 1)
        tokens = np.take_along_axis(transcript.tokens, places, axis=1)
        logits = self._run(programs.read, self._threads.batch, tokens, lengths)
        self.held = self.held + lengths
        return None if later else logits

    def draw(self, logits: Array, transcript: Transcript, active: np.ndarray) -> Transcript:
        inputs = self._setup.sampler, logits, transcript, active
        longer = self._compiled(programs.draw, self._threads.batch, *inputs)(*inputs)
        return self._setup.agreed(jax.device_get(longer))

    def decode(
        self, transcript: Transcript, budgets: np.ndarray, undoable: bool = False
    ) -> Transcript:
        """Draws up to `budgets` tokens for prompts that have one unread token.

        If they must be `undoable` and the cache cannot be rewound, it does not keep them.
        """
        held, forgets = self.held, undoable and not caches.reach(self._cache)
        inputs = transcript, budgets.astype(np.int32)
        longer = self._extend(programs.decode, self._threads.decode, *inputs, forgets=forgets)
        self.held = held if forgets else self.held
        return longer

    def verify(self, transcript: Transcript, drafts: np.ndarray, active: np.ndarray) -> Transcript:
        """Draws a token for each `active` prompt, and one more for each draft that it equals."""
        return self._extend(programs.verify, self._threads.batch, transcript, drafts, active)

    def _extend(
        self, program: Any, threads: int | None, transcript: Transcript, *inputs: Any, **static: Any
    ) -> Transcript:
        longer = self._run(program, threads, self._setup.sampler, transcript, *inputs, **static)
        longer = self._setup.agreed(jax.tree.map(np.asarray, longer))
        self.held = self.held + longer.lengths - transcript.lengths
        return longer

    def _run(self, program: Any, threads: int | None, *inputs: Any, **static: Any) -> Any:
        inputs = self._model, self._cache, self.held.astype(np.int32), *inputs
        compiled = self._compiled(mesh.on_each_device(program), threads, *inputs, **static)
        result, self._cache = compiled(*inputs)
        return jax.device_get(result) if self._model.mesh else jax.block_until_ready(result)

    def _compiled(
        self, program: Any, threads: int | None, *inputs: Any, **static: Any
    ) -> jax.stages.Compiled:
        key = program, *static.values(), *(x.shape for x in inputs if isinstance(x, np.ndarray))
        if key not in self._programs:
            with (
                self._setup.stopwatch.paused(),
                jaxops.options(**self._options),
                jaxops.options(threads=threads),
            ):
                self._programs[key] = compiling.compiled(program, *inputs, **static)
        return self._programs[key]
