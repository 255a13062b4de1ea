"""Several processes run one engine. The first one's inputs, draws and clock hold for all."""

import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxops._engine.programs import Batch
from jaxops._models import Model


class Hosts:
    def __init__(self, *models: Any) -> None:
        meshes = (model.mesh for model in models if isinstance(model, Model))
        self._are_several = any(mesh and mesh.is_multi_process for mesh in meshes)

    def agreed(self, arrays: Any) -> Any:
        if not self._are_several:
            return arrays
        with jax.set_mesh(None):
            return multihost_utils.broadcast_one_to_all(arrays)

    def agreed_batch(self, batch: Batch) -> Batch:
        """Each process keeps its own accounts, which must therefore lead to the same tokens."""
        if not self._are_several:
            return batch
        work = np.concatenate([batch.ids, batch.kv_lengths, batch.budgets])
        with jax.set_mesh(None):
            sums = multihost_utils.process_allgather(np.uint32(zlib.crc32(work.tobytes())))
        if (sums != sums[0]).any():
            raise RuntimeError(
                "the processes were given different requests; each must make the same calls, in "
                "the same order and from one thread"
            )
        return self.agreed(batch)
