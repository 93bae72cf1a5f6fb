"""Exceptions for what libraries do that would be refused, and cannot reach a result. Each has a test of its limits."""

from __future__ import annotations

FILES = "<files>"
"""Stands for all that Python's own code reads for a function."""

SETS = "<sets>"
"""Stands for the order of each set that a function goes through."""

PARDONED_READS: frozenset[tuple[str, str, str]] = frozenset(
    {
        # It formats the stack, from the source files, for the message of an error. Only a host callback shows that.
        *(
            ("equinox._errors", "branched_error_if_impl", name)
            for name in ("f_locals", "walk_stack", "format_tb", FILES)
        ),
        # A random mark for each nested `filter_jit`, which the same message looks for on the stack.
        ("equinox._jit", "_call", "urandom"),
        # It fills dicts from a set of letters, and only looks them up.
        ("mujoco.mjx._src.scan", "flat", SETS),
    }
)
"""The module and the function that reads, and the name that it reads."""

_HANDED_OVER = ("update_context_stacks", "ref_index_stack", "index_ref_stack", "tmp_static_cache")
BOOKKEEPING: dict[tuple[str, str], tuple[str, ...]] = {
    ("flax.ids", "UUIDManager"): ("_id",),  # The last `SERIAL_NUMBER`.
    # What NNX's transformations hand across `jit`, so as to put objects together again. JAX's memory cache leaves it
    # out too. The modes in the same object count.
    ("flax.nnx.graphlib", "GraphContext"): _HANDED_OVER,
    ("flax.nnx.graph", "GraphContext"): _HANDED_OVER,
}
"""By module and class, the attributes that are left out."""

PURE_MEMOS = {("jaxtyping._pytree_type", "_MetaPyTree.__getitem__")}
"""What such an `lru_cache` holds follows from its keys, so it does not count."""

MADE_FLOATS = {("optax.schedules._schedule", "cosine_decay_schedule.<locals>.schedule"): ("decay_steps",)}
"""The function turns that variable of its closure into a float before any use, so it counts as one from the start."""

SERIAL_NUMBER = ("flax.ids", "FlaxId")
"""Linen numbers its modules only to tell whether two are one, so only which are equal counts."""

FLAG_VALUES = ("absl.flags._flagvalues", "FlagValues")
"""It keys tables by `id`. Only the flags themselves count."""
FLAG_MACHINERY = ("parser", "serializer", "validators")
"""These have done their work once a flag has its value."""

NATIVE_ENUMS = ("mujoco._enums",)
"""Native classes whose instances are fixed numbers."""
