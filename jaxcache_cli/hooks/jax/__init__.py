"""All that knows JAX's private names. `names` lists them, and `versions` says what each is needed for."""
