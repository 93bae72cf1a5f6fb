"""What a trace does besides making a program. Each case shows whether it was done."""

import contextvars
import functools
import logging
import os
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import cfg
import jax
import jax.numpy as jnp
import numpy as np
from harness import X, refused, run

TRACES = 0
SEEN = contextvars.ContextVar("seen", default=False)


@refused("it changes shapes while tracing")
def appending():
    shapes = []
    return run(lambda x: shapes.append(x.shape) or x), shapes


@refused("it sets the global TRACES", at="TRACES += 1")
def counting():
    def step(x):
        global TRACES
        TRACES += 1
        return x

    return run(step), TRACES


@refused("it changes count while tracing", at="count += 1")
def counting_in_a_closure():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x

    return run(step), count


@refused("it changes model.size while tracing", at="model.size = len(x)")
def setting_an_attribute():
    model = types.SimpleNamespace(size=0)

    def step(x):
        model.size = len(x)
        return x

    return run(step), vars(model)


@refused("it sets cfg.SIZE", at="cfg.SIZE = len(x)")
def setting_an_attribute_of_a_module():
    def step(x):
        cfg.SIZE = len(x)
        return x

    return run(step), vars(cfg).pop("SIZE", None)


@refused("it changes model.size while tracing")
def setting_an_attribute_of_a_static_argument():
    model = type("Model", (), {})()
    model.size = 0
    return run(lambda x, model: setattr(model, "size", len(x)) or x, X, model, static_argnums=1), model.size


@refused("it changes sizes while tracing")
def writing_into_an_array():
    sizes = np.zeros(1)
    return run(lambda x: sizes.fill(len(x)) or x), sizes


@refused("it changes traps.effects.SEEN while tracing")
def setting_a_context_variable():
    def body():
        return run(lambda x: SEEN.set(True) and x), SEEN.get()

    return contextvars.copy_context().run(body)


@refused("it sets an environment variable")
def setting_a_variable():
    with mock.patch.dict(os.environ):
        return run(lambda x: os.environ.update(TRAP_TRACED="1") or x), os.getenv("TRAP_TRACED")


@refused("it changes a setting of JAX's", at="config.update")
def changing_a_setting_of_jax():
    previous = jax.config.jax_default_matmul_precision
    try:
        result = run(lambda x: jax.config.update("jax_default_matmul_precision", "highest") or x)
        return result, jax.config.jax_default_matmul_precision
    finally:
        jax.config.update("jax_default_matmul_precision", previous)


@refused("it changes the filters of warnings")
def changing_the_warning_filters():
    return run(lambda x: warnings.simplefilter("ignore", BytesWarning) or x), str(warnings.filters[0])


@refused("it uses jax.register_static", at="jax.tree_util.register_static(Late")
def registering_a_pytree():
    class Late:
        pass

    def step(x):
        jax.tree_util.register_static(Late)
        return x

    return run(step), len(jax.tree.leaves(Late()))


@refused("it uses numpy.random.seed")
def seeding():
    np.random.seed(1)
    return run(lambda x: np.random.seed(2) or x), np.random.rand()


@refused("it warns (UserWarning)")
def warning():
    return run(lambda x: warnings.warn("slow path", stacklevel=1) or x)


@refused("it warns (UserWarning)")
def warning_from_jax():
    return run(lambda x: jnp.zeros(3, "float64") + x)


@refused("it writes a file")
def writing_a_file():
    path = Path("traced.txt")
    path.unlink(missing_ok=True)
    return run(lambda x: path.write_text("tracing") and x), path.exists()


@refused("it uses os.mkdir")
def making_a_folder():
    result = run(lambda x: os.makedirs("traced", exist_ok=True) or x)
    os.rmdir("traced")
    return result


@refused("it calls back to Python")
def callback():
    return run(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x))


@refused("it calls back to Python")
def debug_print():
    return run(lambda x: jax.debug.print("{}", x) or x)


@refused("it has an effect when it runs, such as writing to a ref", at="def step(x):")
def closed_over_ref():
    total = jax.new_ref(jnp.zeros(3))

    def step(x):
        total[...] += x

    return run(step), total[...]


@refused("it has an effect when it runs, such as writing to a ref", at="def step(total):")
def ref_as_an_argument():
    def step(total):
        total[...] += 1

    total = jax.new_ref(jnp.zeros(3))
    return run(step, total), total[...]


@refused("it can reach a tracer or a ref")
def leaking_a_tracer():
    kept = {}
    return run(lambda x: kept.setdefault("x", x)), list(kept)


@refused("it changes a logger")
def adding_a_handler():
    logger = logging.getLogger("handled")
    return run(lambda x: logger.addHandler(logging.NullHandler()) or x), len(logger.handlers)


@refused("it warns (DeprecationWarning)", at="use LR")
def reading_a_deprecated_attribute():
    warnings.filterwarnings("ignore")
    warnings.filterwarnings("always", module=__name__)
    return run(lambda x: x * cfg.OLD_RATE)


@refused("it changes what registry has kept")
def changing_what_a_memo_holds():
    registry = functools.cache(list)
    registry()
    return run(lambda x: registry().append(x.shape) or x), registry()


@refused("it changes tally.SHAPES", at="tally.SHAPES.append")
def changing_a_module_that_it_imports():
    def step(x):
        import tally

        tally.SHAPES.append(x.shape)
        return x

    return run(step), sys.modules["tally"].SHAPES


@refused("it changes model.log", at=None)
def replacing_a_list_by_its_like():
    model = type("Model", (), {})()
    model.log = old = []

    def step(x):
        model.log = []
        return x

    return run(step), model.log is old
