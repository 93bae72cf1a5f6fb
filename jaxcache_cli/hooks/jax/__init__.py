"""All that knows JAX's private names. `names` lists them, and `capabilities` says what each is needed for."""

COMPILING = "backend_compile"
"""How the function that calls XLA's compiler begins its name. It is here for modules that must import little."""
