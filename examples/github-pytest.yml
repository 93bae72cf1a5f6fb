# Copy to .github/workflows/. It restores a cache, runs the tests on it, and saves what they used.
name: pytest
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    env:
      JAX_COMPILATION_CACHE_DIR: ${{ github.workspace }}/.jax-cache
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install
        # In your own project, install its requirements, and jaxcache-cli from its git URL.
        run: pip install . pytest pytest-xdist
      - name: Fingerprint
        id: jax
        run: |
          fingerprint=$(jaxcache fingerprint)
          echo "fingerprint=$fingerprint" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: .jax-cache
          key: pytest-${{ steps.jax.outputs.fingerprint }}-${{ github.sha }}
          restore-keys: pytest-${{ steps.jax.outputs.fingerprint }}-
      - name: Test
        run: pytest --jaxcache -n auto
      - name: Keep what the tests used
        run: jaxcache prune --unused
