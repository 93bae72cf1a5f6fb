"""All that knows JAX's private names. `names` lists them, and `capabilities` says what each is needed for."""
