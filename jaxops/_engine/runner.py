"""One model's cache, with the schedulers that deal it out and the programs that run on it."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core import compiling, options
from jaxops._engine import packing, programs, sizes
from jaxops._engine.hosts import Hosts
from jaxops._engine.programs import Kind
from jaxops._engine.request import Draw, Request
from jaxops._engine.sampler import as_draws
from jaxops._engine.scheduling import CacheMap, Capacity, Scheduler, Turn, pages_soon
from jaxops._engine.settings import Settings, Threads
from jaxops._engine.tables import Tables
from jaxops._models import Model
from jaxops._models.blocks.state import UNLIMITED

_PAGES_PER_JOB = 2  # A lane that has so much more of a prompt is worth one more neighbour.


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the target's runner and the draft's have in common.

    Attributes:
        options: The caller's when the engine was made. A step may run later, on another thread.
        vocab_size: The target's.
    """

    settings: Settings
    options: options.Options
    hosts: Hosts
    vocab_size: int


class Outcome(NamedTuple):
    draws: dict[Request, list[Draw]]
    scores: dict[Request, list[Draw]]
    seconds: float  # Without compilation.


class Runner:
    """It holds no weights: any of the same shapes may come with a step.

    Attributes:
        is_exact: Whether a row's bits are the same in any batch, which only the CPU's kernels
            promise. Elsewhere the clock must decide nothing, or a call's text could vary.
    """

    def __init__(self, model: Model, setup: Setup, threads: Threads, longest_draft: int) -> None:
        self._setup, self._threads, self._mesh = setup, threads, model.mesh
        self.is_exact = sizes.on_cpu_kernels(model, setup.options)
        self._config = model.config.within(setup.settings.cache_tokens or UNLIMITED)
        self._lane_count = sizes.count_lanes(model)
        self._most_jobs = setup.settings.max_sequences or sizes.DEFAULT_SEQUENCES
        self._set_capacity(sizes.capacity(model, setup.settings, longest_draft, setup.options))
        self.clear()

    def _set_capacity(self, capacity: Capacity) -> None:
        self._programs: dict[Any, compiling.Program] = {}
        self._tables = Tables(capacity, self._lane_count, self._setup.vocab_size, self._mesh)
        self.capacity = capacity

    def _grow(self, capacity: Capacity) -> None:
        if capacity != self.capacity:
            self._is_allocated &= capacity.pages == self.capacity.pages
            self._set_capacity(capacity)
            for lane in self._lanes:
                lane.cache.grow(capacity)

    def clear(self) -> None:
        """Forgets every job and every prefix."""
        self._lanes = [Scheduler[Request](self.capacity) for _ in range(self._lane_count)]
        self._lane_of: dict[Request, Scheduler[Request]] = {}
        self._cache, self._is_allocated = None, False

    @property
    def is_full(self) -> bool:
        """Whether one more job could only wait."""
        return len(self._lane_of) >= self._most_jobs

    def load(self) -> dict[str, int]:
        pools = [lane.cache.pools[0] for lane in self._lanes]
        return {
            "running": sum(len(lane.running) for lane in self._lanes),
            "waiting": sum(len(lane.waiting) for lane in self._lanes),
            "pages": sum(pool.size for pool in pools),
            "pages_in_use": sum(len(pool.users) for pool in pools),
        }

    def add(self, job: Request) -> None:
        def cost(lane: Scheduler[Request]) -> tuple[bool, int]:
            saved, count = lane.cache.count_seen(job.sequences[0]), len(lane.jobs)
            return count >= self.capacity.rows, count * _PAGES_PER_JOB - saved

        self._lane_of[job] = min(self._lanes, key=cost)
        self._lane_of[job].add(job)

    def remove(self, job: Request) -> None:
        self._lane_of.pop(job).remove(job)

    def cache_of(self, turn: Turn[Request]) -> CacheMap:
        return self._lane_of[turn.job].cache

    def share_of_check(self) -> int:
        """The tokens that each running sequence may have in a step that checks drafts."""
        rows = max(sum(len(job.sequences) for job in lane.running) for lane in self._lanes)
        return self.capacity.checked // rows

    def plan(self) -> list[Turn[Request]]:
        is_bounded = self._setup.settings.cache_tokens is not None
        for needs in map(pages_soon, self._lane_of):
            if sum(needs) > self.capacity.pages or max(needs) > self.capacity.longest:
                self._grow(sizes.grown(self.capacity, needs, is_bounded))
        return [turn for lane in self._lanes for turn in lane.plan()]

    def run(self, model: Model, kind: Kind, turns: Sequence[Turn[Request]]) -> Outcome:
        """One step. Each turn must be committed afterwards."""
        lanes = [[x for x in turns if self._lane_of[x.job] is lane] for lane in self._lanes]
        for turn in turns:
            self.cache_of(turn).give_slots(turn, after_each_token=kind is Kind.VERIFY)
        size = sizes.of_step(kind, max(map(packing.count_tokens, lanes)), self.capacity)
        tables = self._tables.fill(turns)
        parts = [packing.pack(x, kind, size, self.capacity, self._tables.controls) for x in lanes]
        batch = jax.tree.map(lambda *each: np.concatenate(each), *parts) if parts[1:] else parts[0]
        with jax.debug_nans(False), jax.debug_infs(False):  # Unused pages hold any bits.
            draws, scores, seconds = self._execute(model, kind, size, batch, tables)

        outcome = Outcome({}, {}, float(seconds))
        for lane, own in enumerate(lanes):
            for turn, row, token in packing.starts(own):
                top = turn.job.rules.settings.logprobs or 0
                outcome.draws[turn.job] = draws.of_row(lane * len(parts[0].budgets) + row, top)
                if turn.job.is_scored:
                    span = slice(start := lane * size + token, start + len(turn.pieces[0].ids))
                    outcome.scores[turn.job] = as_draws(top, *(x[span] for x in scores))
        return outcome

    def _execute(self, model: Model, kind: Kind, size: int, batch: Any, tables: Any) -> Any:
        # Without its tokenizer, a model shares programs with others of its architecture.
        model = dataclasses.replace(model, config=self._config, tokenizer=None)
        hosts = self._setup.hosts
        if not self._is_allocated:
            sized = {"capacity": self.capacity, "dtype": self._setup.settings.cache_dtype}
            key = programs.allocate, self._cache is None
            allocate = self._compiled(key, None, programs.allocate, model, self._cache, **sized)
            self._cache, self._is_allocated = allocate(model, self._cache), True

        threads = self._threads.decode if kind is Kind.DECODE else self._threads.batch
        inputs = model, self._cache, hosts.agreed_batch(batch), tables
        how = {"kind": kind, "has_kernel": self.is_exact}
        step = self._compiled((kind, size), threads, programs.step, *inputs, **how)
        start = time.perf_counter()
        results, self._cache = step(*inputs)
        results = jax.tree.map(np.asarray, results)
        return hosts.agreed((*results, np.float32(time.perf_counter() - start)))

    def _compiled(
        self, key: Any, threads: int | None, program: Any, *inputs: Any, **static: Any
    ) -> compiling.Program:
        if key not in self._programs:
            with options.exactly(self._setup.options.updated(None, threads, None)):
                self._programs[key] = compiling.compiled(program, *inputs, **static)
        return self._programs[key]
