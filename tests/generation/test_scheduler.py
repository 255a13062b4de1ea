"""The scheduler, on a make-believe cache whose places remember which prefix was written there."""

import dataclasses
import random
from array import array

import pytest

from jaxops._engine.scheduling import NOWHERE, PAGE, Capacity, Job, Scheduler, Sequence, pages_for


def new_job(prompts, reply, is_scored=False):
    back = is_scored or len(prompts) > 1
    sequences = [Sequence(array("i", x), len(x) - back, len(x) + reply - 1, back) for x in prompts]
    return Job(sequences, is_scored)


def is_done(job):
    [first, *_] = job.sequences
    return first.unread == 1 if job.is_scored else len(first.tokens) > first.limit


def next_token(tokens):
    return hash(tuple(tokens[-3:])) % 3


class World:
    def __init__(self, capacity, rng):
        self.scheduler, self.rng = Scheduler(capacity), rng
        self.cache = self.scheduler.cache
        self.pages = {window: {} for window in self.cache.pools}
        self.states, self.done = {}, set()
        self.read = self.preempted = 0

    def step(self):
        before = set(self.scheduler.running)
        turns = self.scheduler.plan()
        self.preempted += len(before - set(self.scheduler.running))
        capacity, pieces = self.cache.capacity, [piece for turn in turns for piece in turn.pieces]
        assert 0 < len(pieces) <= capacity.rows
        assert sum(len(piece.ids) for piece in pieces) <= capacity.chunk + capacity.rows
        for turn in turns:
            self.check_cuts(turn)
        mode = "read"
        if all(turn.is_decoding for turn in turns):
            mode = self.rng.choice(["burst", "draft"])
        plans = [self.extend(turn, mode) for turn in turns]
        for turn in turns:
            self.cache.give_slots(turn, after_each_token=mode == "draft")
        self.compute(turns, [more for more, _ in plans], mode)
        for turn, (_, drawn) in zip(turns, plans, strict=True):
            for sequence in turn.job.sequences:
                sequence.tokens.extend(drawn)
            self.cache.commit(turn, None if mode == "read" else len(drawn))
            if is_done(turn.job):
                self.scheduler.remove(turn.job)
                self.done.add(turn.job)
        self.check_accounts()

    def check_cuts(self, turn):
        for piece in turn.pieces:
            sequence, count = piece.sequence, len(piece.ids)
            if sequence.held >= sequence.prompt_end:
                assert count <= 8
            elif count != sequence.prompt_end:
                assert sequence.held % PAGE == 0 and count > 16
                assert sequence.held + count <= sequence.prompt_end

    def extend(self, turn, mode):
        """What the step reads beyond the pieces' ids, and what it draws."""
        first = turn.job.sequences[0]
        count = min(self.rng.randint(1, 12), first.limit + 1 - len(first.tokens))
        if mode == "burst":
            count = min(count, self.cache.steps_to_snapshot(turn))
        if mode == "draft":
            count = min(count, self.cache.capacity.checked // self.cache.capacity.rows)
        count = turn.draws if mode == "read" else 1 + self.cache.stretch(turn, count - 1)
        drawn = []
        for _ in range(count):
            drawn.append(next_token([*first.tokens[-3:], *drawn]))
        if mode != "draft":
            return drawn[:-1], drawn
        right = self.rng.randrange(count)
        turn.is_tentative = count > 1
        for piece in turn.pieces:
            piece.ids.extend(drawn[:right] + [9] * (count - 1 - right))
        return [], drawn[: right + 1]

    def compute(self, turns, more_of_each, mode):
        """Every write comes first, as if all ran at once. Then all that is read must be right."""
        writers, reads, old_states = {}, [], dict(self.states)
        for turn, more in zip(turns, more_of_each, strict=True):
            for piece in turn.pieces:
                sequence = piece.sequence
                start, tokens = (
                    sequence.held,
                    (*sequence.tokens[: sequence.held], *piece.ids, *more),
                )
                names = [0]
                for token in tokens:
                    names.append(hash((names[-1], token)))
                self.read += len(tokens) - start
                for window, pages in sequence.pages.items():
                    for at in range(start, len(tokens)):
                        page = pages[at // PAGE]
                        assert self.cache.pools[window].is_writable(page)
                        assert writers.setdefault((window, page), piece) is piece
                        self.pages[window][page, at % PAGE] = names[at + 1]
                    seen = range(max(start + 1 - window, 0) if window else 0, len(tokens))
                    reads += [(window, pages[at // PAGE], at % PAGE, names[at + 1]) for at in seen]
                if self.cache.capacity.is_recurrent:
                    assert not start or old_states[sequence.slot] == names[start]
                    written = names[start + 1 :] if mode == "draft" else names[-1:]
                    for slot, name in zip(piece.slots, written, strict=True):
                        assert writers.setdefault(("slot", slot), piece) is piece
                        self.states[slot] = name
        assert all(self.pages[window][page, at] == name for window, page, at, name in reads)

    def check_accounts(self):
        sequences = [sequence for job in self.scheduler.jobs for sequence in job.sequences]
        used = [
            (pool, [page for sequence in sequences for page in sequence.pages.get(window, ())])
            for window, pool in self.cache.pools.items()
        ]
        for pool, pages in [*used, (self.cache.slots, [sequence.slot for sequence in sequences])]:
            pages = [page for page in pages if page != NOWHERE]
            assert sorted(pool.users.elements()) == sorted(pages)
            assert all(0 <= page < pool.size for page in pages)

    def finish(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        while self.scheduler.jobs:
            self.step()


def random_job(rng, stems, capacity):
    while True:
        count = min(rng.choice([1, 1, 1, 2]), capacity.rows)
        prompts = [
            rng.choice(stems)[: rng.randint(0, 200)] + rng.choices(range(3), k=rng.randint(2, 60))
            for _ in range(count)
        ]
        is_scored = count == 1 and rng.random() < 0.1
        job = new_job(prompts, 0 if is_scored else rng.choice([1, 5, 40, 330]), is_scored)
        if sum(pages_for(sequence.limit) for sequence in job.sequences) <= capacity.pages:
            return job


@pytest.mark.parametrize("seed", range(12))
def test_no_page_leaks_or_has_two_writers_and_nothing_starves(seed):
    rng = random.Random(seed)
    rows = [1, 2, 5][seed % 3]
    capacity = Capacity(
        rows=rows,
        pages=rng.choice([14, 24]),
        longest=24,
        windows=[(), (5,), (40, 70), ()][seed % 4],
        is_recurrent=seed >= 6,
        chunk=rng.choice([64, 96]),
        checked=6 * rows,
    )
    world, stems = World(capacity, rng), [rng.choices(range(3), k=200) for _ in range(2)]
    scheduler, arrivals = world.scheduler, []
    for _ in range(260):
        # There is always more to come, so a job that others could overtake would never end.
        while len(scheduler.waiting) < 3:
            arrivals.append(random_job(rng, stems, capacity))
            scheduler.add(arrivals[-1])
        if rng.random() < 0.03:
            scheduler.remove(rng.choice(scheduler.jobs))
        oldest = min(scheduler.jobs, key=arrivals.index)
        held = sum(sequence.held for sequence in oldest.sequences)
        world.step()
        assert oldest in world.done or sum(sequence.held for sequence in oldest.sequences) > held
    world.finish()
    for pool in *world.cache.pools.values(), world.cache.slots:
        assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))


SHAPES = [
    Capacity(4, 40, 40, checked=8),
    Capacity(4, 40, 40, windows=(40,), is_recurrent=True, checked=8),
]


@pytest.mark.parametrize("capacity", SHAPES)
def test_the_youngest_gives_way_when_pages_run_out(capacity):
    world = World(dataclasses.replace(capacity, pages=20), random.Random(0))
    jobs = [new_job([[token] * 20], 600) for token in range(2)]
    world.finish(*jobs)
    assert world.preempted == 1 and all(map(is_done, jobs))


@pytest.mark.parametrize("capacity", SHAPES)
def test_replies_of_the_usual_length_wait_instead(capacity):
    world = World(dataclasses.replace(capacity, pages=20), random.Random(0))
    world.finish(*(new_job([[token] * 20], 256) for token in range(4)))
    assert not world.preempted


@pytest.mark.parametrize("capacity", SHAPES)
def test_equal_prompts_that_come_together_are_read_once(capacity):
    world = World(capacity, random.Random(0))
    jobs = [new_job([list(range(300))], 1) for _ in range(4)]
    world.finish(*jobs)
    assert [job.cached_tokens for job in jobs] == [0, 256, 256, 256]
    assert world.read == 300 + 3 * 44


def test_a_recurrent_state_is_kept_where_prompts_part():
    world = World(SHAPES[1], random.Random(0))
    jobs = [new_job([[1] * 100 + [token] * 100], 1) for token in range(2, 5)]
    world.finish(*jobs)
    assert [job.cached_tokens for job in jobs] == [0, 0, 96]


def test_a_long_reply_keeps_one_snapshot_and_its_window():
    capacity = dataclasses.replace(SHAPES[1], rows=1)
    world, job = World(capacity, random.Random(0)), new_job([[1, 2]], 1200)
    world.finish(job)
    assert capacity.pages_of(40) < 15 and len(world.cache.slots.by_key) == 1
    world.finish(again := new_job([[*job.sequences[0].tokens, *[1] * 20]], 1))
    assert again.cached_tokens == 1184


def test_the_end_of_the_least_used_prefix_goes_first():
    world = World(Capacity(1, 8, 8), random.Random(0))
    jobs = [new_job([[token] * 96 + [0] * 20], 1) for token in (1, 2, 1, 3, 1, 2)]
    world.finish(*jobs)
    assert [job.cached_tokens for job in jobs] == [0, 0, 96, 0, 96, 32]
