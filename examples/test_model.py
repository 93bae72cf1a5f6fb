"""A few tests of the model. They know nothing of jaxcache."""

import jax
import model
import pytest


@pytest.mark.parametrize("size", [8, 16])
def test_a_step_lowers_the_loss(size):
    params, batch = model.initial_params(), model.make_batch(size)
    params, before = model.train_step(params, batch, 0.1)
    assert jax.jit(model.loss)(params, batch) < before


def test_no_token_repeats():
    assert model.repeats(model.make_batch(8)) == 0
