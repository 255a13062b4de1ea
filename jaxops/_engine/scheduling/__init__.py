"""Decides what each step computes, and where in the cache it goes. There is no JAX in here."""

from jaxops._engine.scheduling.cache_map import CacheMap, Capacity
from jaxops._engine.scheduling.pool import NOWHERE
from jaxops._engine.scheduling.scheduler import Scheduler, pages_soon
from jaxops._engine.scheduling.work import PAGE, Job, Piece, Sequence, Turn, pages_for

__all__ = [
    "NOWHERE",
    "PAGE",
    "CacheMap",
    "Capacity",
    "Job",
    "Piece",
    "Scheduler",
    "Sequence",
    "Turn",
    "pages_for",
    "pages_soon",
]
