"""Which kernel instances have run, and how much of their PTX."""

from collections.abc import Mapping, Sequence

from tests.cuda import emulation


def _instances() -> dict:
    return {f"{x.name} for sm_{x.target}": x for x in emulation.device().instances()}


class Coverage:
    """Merges what several processes have run."""

    def __init__(self) -> None:
        self._run: dict[str, set[int]] = {name: set() for name in _instances()}

    @staticmethod
    def of_this_process() -> dict[str, list[int]]:
        return {name: instance.instructions_run() for name, instance in _instances().items()}

    def add(self, run: Mapping[str, Sequence[int]]) -> None:
        for name, instructions in run.items():
            self._run[name].update(instructions)

    def unreached(self) -> list[str]:
        return sorted(name for name, instructions in self._run.items() if not instructions)

    def summary(self) -> str:
        reached = len(self._run) - len(self.unreached())
        total = sum(instance.instructions() for instance in _instances().values())
        share = sum(map(len, self._run.values())) / total
        return (
            f"{reached} of {len(self._run)} CUDA kernel instances ran, and {share:.0%} of the PTX"
        )
