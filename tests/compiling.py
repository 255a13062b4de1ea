"""Most of the tests' time goes to XLA's compiler. These options of its cut that."""

import contextlib

import jax
from jax._src import compiler  # Its public options are set for one `jit`, or for the process.

# Sharing a small program's code between threads costs more than it saves.
_ONE_THREAD = {"xla_cpu_parallel_codegen_split_count": 1}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
# The oldest jax still has the code generator that came before MLIR's, which takes half the time.
_GENERATOR = ["xla_cpu_use_fusion_emitters"] if jax.__version_info__ < (0, 11) else []

# The generator affects what is fused and copied, so a test of that needs the one that users have.
USUAL_GENERATOR = dict.fromkeys(_GENERATOR, True)


@contextlib.contextmanager
def _defaults(options):
    original = compiler.get_compile_options

    def with_defaults(*arguments, env_options_overrides=None, **keywords):
        chosen = options | dict(env_options_overrides or {})
        return original(*arguments, env_options_overrides=chosen, **keywords)

    compiler.get_compile_options = with_defaults
    try:
        yield
    finally:
        compiler.get_compile_options = original


def on_one_thread():
    return _defaults(_ONE_THREAD)


def quickly():
    return _defaults(_UNOPTIMISED | dict.fromkeys(_GENERATOR, False))


def as_users_do():
    """Undoes `quickly`, for a program that runs long enough for the optimiser to pay."""
    optimised = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    return _defaults(optimised | USUAL_GENERATOR)
