import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

from tests.contract import cases

BATCH = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One use of a declared op, through its public function.

    Attributes:
        op: The declared op, which `function` calls exactly once.
        function: Takes the `rows` arguments and then the `shared` ones.
        rows: Makes, from a seed, a tuple of pytrees whose leaves all start with a BATCH axis.
        shared: Makes, from a seed, a tuple of the arguments that all rows use.
        state: The position of the argument that is updated in place.
        new_state: Picks that argument's next value out of the result.
        differentiable: Whether float results have derivatives in the float arguments.
        split: For each argument, its axis of heads or output rows, or None. In a pytree, that
            axis of each leaf that has it; a function gets the leaf and returns its axis.
        helpers: The other kernels that it calls, once for each call.
        tolerance: Of the largest value, between the kernel and the reference.
        symbolic: The sizes that `jax.export` leaves open besides the batch, as {size: expression}.
            Every axis of such a size counts, and the case must also run with all of them shorter.
    """

    op: str
    function: Callable
    rows: Callable
    shared: Callable = lambda seed: ()
    variant: str = ""
    state: int | None = None
    new_state: Callable = lambda result: result
    differentiable: bool = True
    split: tuple = ()
    helpers: tuple[str, ...] = ()
    tolerance: float = 1e-5
    symbolic: dict[int, str] = dataclasses.field(default_factory=dict)

    @property
    def name(self):
        return f"{self.op}-{self.variant}" if self.variant else self.op


def all_cases():
    modules = pkgutil.iter_modules(cases.__path__, f"{cases.__name__}.")
    return [case for module in modules for case in importlib.import_module(module.name).CASES]
