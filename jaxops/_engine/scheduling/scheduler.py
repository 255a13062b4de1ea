"""Continuous batching: first come, first served, within the pages that there are."""

import collections
from collections.abc import Iterable
from typing import Generic

from jaxops._engine.scheduling.cache_map import CacheMap, Capacity
from jaxops._engine.scheduling.work import AnyJob, Job, Piece, Turn, pages_for

# A job is admitted if this much of every reply fits. Only longer ones can run out of pages.
_OUTLOOK = 256


def pages_soon(job: Job) -> list[int]:
    """What each of its sequences will need before long."""
    return [pages_for(min(len(s.tokens) + _OUTLOOK, s.limit)) for s in job.sequences]


class Scheduler(Generic[AnyJob]):
    """Each step is a `plan`, and then a `cache.commit` of each turn.

    Where pages run out, the youngest job gives up its own and waits to read its tokens again. So
    the oldest always advances, provided that it fits alone.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.cache = CacheMap(capacity)
        self.running: list[AnyJob] = []
        self.waiting: collections.deque[AnyJob] = collections.deque()

    @property
    def jobs(self) -> list[AnyJob]:
        return [*self.running, *self.waiting]

    def add(self, job: AnyJob) -> None:
        self.waiting.append(job)

    def remove(self, job: AnyJob) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        for sequence in job.sequences:
            self.cache.release(sequence)

    def plan(self) -> list[Turn[AnyJob]]:
        """A token for each job that decodes, and a chunk that the others share. All have pages."""
        turns: list[Turn[AnyJob]] = []
        budget, place = self.cache.capacity.chunk, 0
        while place < len(self.running) or (budget and self._admit()):
            turn = self._turn(self.running[place], budget)
            while not self.cache.reserve(turn):
                self.remove(youngest := self.running[-1])
                self.waiting.appendleft(youngest)
                if youngest is turn.job:
                    return turns
            if turn.pieces:
                turns.append(turn)
            budget -= 0 if turn.is_decoding else sum(len(piece.ids) for piece in turn.pieces)
            place += 1
        return turns

    def _turn(self, job: AnyJob, budget: int) -> Turn[AnyJob]:
        if all(sequence.unread == 1 for sequence in job.sequences):
            return Turn(job, [Piece(s, s.tokens[-1:]) for s in job.sequences], draws=1)
        pieces = []
        for sequence in job.sequences:
            end = sequence.next_cut(budget, self.cache.capacity.is_recurrent)
            if ids := sequence.tokens[sequence.held : end]:
                pieces.append(Piece(sequence, ids))
                budget -= len(ids)
        return Turn(job, pieces, draws=sum(len(x.ids) == x.sequence.unread for x in pieces))

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        job = self.waiting[0]
        if _count_rows([job, *self.running]) > self.cache.capacity.rows:
            return False
        if not job.is_scored:
            for sequence in job.sequences:
                self.cache.reuse(sequence)
        if self.running and (self._lacks_pages(job) or self._gains_by_waiting(job)):
            for sequence in job.sequences:
                self.cache.release(sequence)
            return False
        if job.cached_tokens is None:
            job.cached_tokens = job.sequences[0].held
        self.running.append(self.waiting.popleft())
        return True

    def _lacks_pages(self, job: AnyJob) -> bool:
        jobs = [job, *self.running]
        had = sum(len(sequence.pages[0]) for job in jobs for sequence in job.sequences)
        return sum(sum(pages_soon(job)) for job in jobs) - had > self.cache.pools[0].available

    def _gains_by_waiting(self, job: AnyJob) -> bool:
        """Whether another is about to read the very page that it would read next."""
        return not job.is_scored and any(
            other.held <= own.held < min(own.last_cut, other.last_cut)
            and own.key(page := pages_for(own.held)) == other.key(page)
            for own in job.sequences
            for running in self.running
            for other in running.sequences
        )


def _count_rows(jobs: Iterable[Job]) -> int:
    return sum(len(job.sequences) for job in jobs)
