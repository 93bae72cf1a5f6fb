"""What can be said, and advised, where the user's call of a library led to a compilation.

A cure for code that the user wrote may be impossible inside a library. So each cure here is for a call that the user
makes directly, and has a test against that library.
"""

from __future__ import annotations

from ..keys.fields import LibraryEntry

NO_CURE = "No cure is known for that call."
INJECT_RATE = (
    "That is Optax's learning rate. If it changes often, build the optimizer with optax.inject_hyperparams, as in "
    "optax.inject_hyperparams(optax.adam)(learning_rate=rate), which keeps the rate in the optimizer's state."
)

_FOR_NEW_SELF = {
    "keras": (
        "Compile one model and reuse it: reset its weights with set_weights, and its optimizer's variables by "
        "assigning their first values."
    ),
}
_FOR_EAGER = {
    "flax": "To save up to that much, put the call under jax.jit, or nnx.jit for NNX.",
    "equinox": "To save up to that much, put the call under eqx.filter_jit.",
    "optax": "To save up to that much, put the call under jax.jit.",
}


def describe_entry(entry: LibraryEntry) -> str:
    package, name = entry
    return f"{package}'s {name}" if name else package


def cure_for_new_self(entry: LibraryEntry) -> str:
    """For a method that compiles anew, since it is called on a new object each time."""
    return _FOR_NEW_SELF.get(entry[0], NO_CURE)


def cure_for_eager(entry: LibraryEntry) -> str:
    return _FOR_EAGER.get(entry[0], NO_CURE)


def cure_for_data(entry: LibraryEntry | None, function: str) -> str | None:
    """For an array that is baked into the library's function of that name."""
    is_sampling = entry and entry[0] == "numpyro" and (entry[1] or "").rpartition(".")[2] in ("run", "warmup")
    if is_sampling and function in ("_fori_collect_loop", "_body_fn", "loop_fn"):
        return (
            "Give the data to MCMC.run as the model's arguments, with MCMC(..., jit_model_args=True). All of those "
            "are then traced, so bind any that is no array, such as a size, with functools.partial(model, ...)."
        )
    return None
