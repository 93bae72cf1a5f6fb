"""The exceptions for libraries, each with a case that hits and a case that tries to get through it."""

import functools
import io
import logging
import os

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import mujoco
import optax
from absl import flags
from flax.training.train_state import TrainState
from harness import X, either, hits, named, notices, refused, run

FLAGS = flags.FLAGS
flags.DEFINE_list("widths", ["1"], "Some widths.")
flags.DEFINE_float("gain", 1.0, "A gain.")
FLAGS(["main.py", "--gain=1"])


class Scale(eqx.Module):
    factor: float = eqx.field(static=True)


class Noted(nn.Module):
    factor: float = 1.0

    @nn.compact
    def __call__(self, x):
        return x * self.factor * self.param("weight", nn.initializers.ones, ())


class Pair(nn.Module):
    first: nn.Module
    second: nn.Module

    def __call__(self, x):
        return self.second(self.first(x))


@hits()
def error_check_and_nested_filter_jit():
    inner = eqx.filter_jit(lambda x: eqx.error_if(x, x[0] > 5, "too large", on_error="nan"))
    return eqx.filter_jit(named(lambda x: inner(x) + 1))(X * either(1, 9))


@notices("static changed")
def static_field_of_an_equinox_module():
    return eqx.filter_jit(named(lambda scale, x: x * scale.factor))(Scale(either(1.0, 2.0)), X)


@notices("the file value.txt changed")
def file_read_beside_an_error_check():
    def step(x):
        with open("value.txt") as file:
            return eqx.error_if(x, x[0] > float(file.read()) - 0.5, "too large", on_error="nan")

    return run(step)


@hits()
def linen_modules_made_before_this_one():
    for _ in range(either(1, 5)):
        Noted()
    model = Noted()
    return run(lambda x: model.apply({"params": {"weight": x[1]}}, x))


@hits()
def linen_class_that_is_lifted_in_the_trace():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(Noted)()(nn.remat(nn.Dense)(3)(x))

    model = Outer()
    variables = model.init(jax.random.key(0), X)
    return run(lambda variables, x: model.apply(variables, x), variables, X)


@notices("model.factor changed")
def field_of_a_linen_module():
    model = Noted(either(1.0, 2.0))
    return run(lambda x: model.apply({"params": {"weight": x[1]}}, x))


@notices("model.second changed")
def linen_modules_that_are_shared_or_not():
    first = Noted()
    model = Pair(first, either(first, Noted()))
    return run(lambda x: model.init(jax.random.key(0), x))


@notices("model.second._id changed")
def linen_modules_that_share_only_their_number():
    first, second = Noted(), Noted()
    object.__setattr__(second, "_id", either(first._id, second._id))
    model = Pair(first, second)
    return run(lambda x: model.init(jax.random.key(0), x))


@notices("model.second._id changed")
def linen_modules_whose_numbers_are_equal():
    first, second = Noted(), Noted()
    second._id.id = either(first._id.id, second._id.id)
    model = Pair(first, second)
    return run(lambda x: model.init(jax.random.key(0), x))


@notices("FLAGS['gain'].default changed")
def default_of_a_flag():
    FLAGS.set_default("gain", either(2.0, 3.0))
    return run(lambda x: x * FLAGS["gain"].default)


@notices("traps.models.FLAGS['widths'] changed")
def flag_that_is_changed_in_place():
    FLAGS.widths.append(either("2", "3"))
    return run(lambda x: x * int(FLAGS.widths[-1]))


@notices("schedule (decay_steps) changed")
def length_of_a_cosine_schedule():
    schedule = optax.cosine_decay_schedule(1.0, either(10, 20))
    return run(lambda x: schedule(x))


@refused("it changes length", at="length = float")
def own_closure_that_is_made_a_float():
    length = 10

    def schedule(x):
        nonlocal length
        length = float(length)
        return x / length

    return run(schedule), length


@notices("integrator changed")
def enum_of_mujoco():
    integrator = either(mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtIntegrator.mjINT_RK4)
    return run(lambda x: x + (integrator == mujoco.mjtIntegrator.mjINT_RK4))


@refused("it uses os.urandom", at="urandom")
def entropy_inside_a_nested_filter_jit():
    inner = eqx.filter_jit(lambda x: x + len(os.urandom(1)))
    return run(lambda x: inner(x))


@refused("it uses os.urandom", at="urandom")
def entropy_in_a_function_that_takes_the_librarys_name():
    def _call(x):
        return x + len(os.urandom(1))

    _call.__code__ = _call.__code__.replace(co_qualname="_call")
    return run(lambda x: type(_call)(_call.__code__, {"__name__": "equinox._jit", "os": os})(x))


@refused("cannot be fingerprinted")
def native_object_of_mujoco():
    options = mujoco.MjOption()
    options.timestep = either(0.1, 0.2)
    return run(lambda x: x * jnp.float32(options.timestep))


@refused("it calls back to Python", at="filter_jit")
def error_check_whose_message_has_the_stack():
    return eqx.filter_jit(named(lambda x: eqx.error_if(x, x[0] > 5, "too large", on_error="raise")))(X)


@hits()
def error_check_after_one_that_was_refused():
    return run(lambda x: eqx.error_if(x, x[0] > 5, "too large", on_error="nan"))


def _train(x):
    model = nn.Dense(1)
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=optax.adam(0.1))
    return state.apply_gradients(grads=state.params)


@refused("return only the arrays, such as a TrainState's params", at=None)
def train_state_that_it_made():
    return run(lambda x: _train(x)).params


@hits()
def arrays_of_a_train_state_that_it_made():
    return run(lambda x: _train(x).params)


@refused("a hit could not make that Noted", at=None)
def linen_module_in_a_memo():
    memo = {}
    run(lambda x: memo.update(first=memo.get("first") or Noted(2.0)) or x)
    return Pair(memo["first"], Noted(3.0)).init(jax.random.key(0), X)


@hits()
def log_inside_a_linen_module():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            logger.warning("block %s", x.shape)
            return Noted()(x)

    logger = logging.getLogger("linen")
    logger.addHandler(logging.StreamHandler(lines := io.StringIO()))
    return run(lambda x: Block().init_with_output(jax.random.key(0), x)[0]), lines.getvalue()


@hits()
def log_and_memo_inside_an_equinox_module():
    class Block(eqx.Module):
        inner: eqx.nn.Linear

        def __call__(self, x):
            logger.warning("block %s", x.shape)
            return self.inner(x) * gain()

    logger, gain = logging.getLogger("equinox_block"), functools.cache(lambda: 2)
    logger.addHandler(logging.StreamHandler(lines := io.StringIO()))
    block = Block(eqx.nn.Linear(3, 1, key=jax.random.key(0)))
    return eqx.filter_jit(named(lambda block: block(X)))(block), lines.getvalue()
