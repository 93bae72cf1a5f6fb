"""What a trace prints or logs. A hit must say the same, as often as stock JAX does."""

import contextvars
import functools
import io
import logging
import sys
import types

import jax
import numpy as np
from harness import X, either, hits, jit, notices, refused, run


def logger_to(name, lines):
    logger, handler = logging.getLogger(name), logging.StreamHandler(lines)
    handler.setFormatter(logging.Formatter("%(levelname)s %(filename)s:%(lineno)d %(funcName)s %(message)s"))
    logger.addHandler(handler)
    return logger


@hits()
def literals_shapes_and_values():
    options = types.SimpleNamespace(name="small model", rate=1e-5)

    def step(x):
        print(f"tracing {options.name} at {options.rate}:", x.shape, x.dtype, x, sep="\t", flush=True)
        print("again", end="", file=sys.stdout)
        sys.stdout.write("!")
        return x

    return run(step)


@notices("name changed")
def value_that_is_only_printed():
    name = either("a", "b")
    return run(lambda x: print(name) or x)


@hits()
def once_for_two_placements():
    step = jit(lambda x: print("tracing") or x + 1)
    return step(X), step(jax.device_put(X, jax.devices()[1]))


@hits()
def once_for_a_lowering_and_a_call():
    step = jit(lambda x: print("tracing") or x + 1)
    return step.lower(X).compile()(X), step(X)


@hits()
def line_of_a_log():
    logger = logger_to("traced", lines := io.StringIO())
    return run(lambda x: logger.warning("tracing %s", x.shape, extra={"part": "model"}) or x), lines.getvalue()


@notices("options.rate changed")
def value_that_only_a_record_reads():
    class Options:
        def __str__(self):
            return f"rate {self.rate}"

    options, logger = Options(), logger_to("formatted", lines := io.StringIO())
    options.rate = either(1, 2)
    return run(lambda x: logger.warning("%s", options) or x), lines.getvalue()


@notices("changed")
def level_that_lets_a_line_through():
    logger = logger_to("quiet", lines := io.StringIO())
    logger.setLevel(either(logging.INFO, logging.DEBUG))
    return run(lambda x: logger.debug("tracing") or x), lines.getvalue()


@refused("it prints or logs a string that it made or read while tracing", at=None)
def string_that_it_made():
    return run(lambda x: print("xyzzy"[::-1]) or x)


@refused("it logs more than a message")
def traceback_in_a_log():
    logger = logger_to("failing", lines := io.StringIO())
    return run(lambda x: logger.error("failed", exc_info=ValueError(1)) or x), lines.getvalue()


@refused("whose code a hit could not find", at=None)
def line_that_jax_logs_for_it():
    logger = logger_to("mapped", lines := io.StringIO())
    return run(lambda x: jax.tree.map(logger.warning, ["tracing"]) and x), lines.getvalue()


@refused("it uses print", at=None)
def print_by_another_name():
    say = functools.partial(print, flush=True)
    return run(lambda x: say("tracing") or x)


@refused("it can reach an object of type io.StringIO")
def print_to_a_file():
    lines = io.StringIO()
    return run(lambda x: print("tracing", file=lines) or x), lines.getvalue()


@refused("it can reach an object of type io.StringIO", at=None)
def stream_that_is_compared():
    def step(x):
        out = sys.stdout
        print("tracing", file=out)
        return x * (1 + (out is sys.stdout))

    return run(step)


@hits()
def filter_that_sees_each_record_once_and_as_it_was():
    logger, seen, login = logger_to("filtered", io.StringIO()), [], {"user": "bob"}
    logger.addFilter(lambda record: seen.append(repr((record.msg, record.args))))
    return run(lambda x: logger.warning("as %(user)s", login) or logger.warning({"size": len(x)}) or x), seen


@refused("the program goes on to use JAX's own trace", at=None)
def print_and_then_a_gradient():
    step = jit(lambda x: print("tracing") or x.sum())
    return step(X), jax.grad(step)(X)


@refused("a second trace gave other side effects", at=None)
def print_that_an_lru_cache_makes_once():
    announce = functools.cache(lambda: print("first"))
    return run(lambda x: announce() or x), announce()


@hits()
def extra_that_is_used_again():
    logger, seen = logger_to("numbered", io.StringIO()), []
    logger.addFilter(lambda record: seen.append(record.layer))

    def step(x):
        extra = {}
        for extra["layer"] in range(2):
            logger.warning("tracing", extra=extra)
        return x

    return run(step), seen


@refused("it logs while scope is set", at="logger.warning")
def filter_that_reads_a_context_variable():
    logger, seen, scope = logger_to("scoped", io.StringIO()), [], contextvars.ContextVar("scope", default="")
    logger.addFilter(lambda record: seen.append(scope.get()))

    def step(x):
        token = scope.set("encoder")
        logger.warning("tracing")
        scope.reset(token)
        return x

    return run(step), seen


@refused("it logs while state.depth is set", at="logger.warning")
def filter_that_reads_what_the_trace_sets_for_a_while():
    logger, seen, state = logger_to("indented", io.StringIO()), [], types.SimpleNamespace(depth=0)
    logger.addFilter(lambda record: seen.append(state.depth))

    def step(x):
        state.depth += 1
        logger.warning("tracing")
        state.depth -= 1
        return x

    return run(step), seen


@hits()
def log_after_a_fill_and_inside_a_loop():
    class Grid:
        size = functools.cached_property(lambda self: 3)

    logger, grid = logger_to("looping", lines := io.StringIO()), Grid()
    step = jit(lambda x: jax.lax.map(lambda each: logger.warning("%d", grid.size) or each, x))
    return step(X), lines.getvalue()


@refused("it logs while state.phase is set", at="logger.warning")
def filter_that_reads_what_ends_as_a_fill():
    logger, seen, state = logger_to("phased", io.StringIO()), [], types.SimpleNamespace(phase=None)
    logger.addFilter(lambda record: seen.append(state.phase))

    def step(x):
        for state.phase in ["decode"] * 5 + ["encode", "decode"]:
            logger.warning("tracing")
        return x

    return run(step), seen


@hits()
def log_under_the_contexts_of_jax_and_numpy():
    logger, mesh = logger_to("sharded", lines := io.StringIO()), jax.make_mesh((1,), ("x",))

    def part(x):
        with np.errstate(all="ignore"):
            return logger.warning("tracing") or x

    return run(lambda x: jax.shard_map(part, mesh=mesh, out_specs=jax.P(), in_specs=jax.P())(x)), lines.getvalue()
