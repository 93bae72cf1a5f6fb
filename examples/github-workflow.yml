# Copy to .github/workflows/. It restores a cache, warms what is missing, fails on a compile or growth, and saves what was used.
name: test
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    env:
      JAX_COMPILATION_CACHE_DIR: ${{ github.workspace }}/.jax-cache
      JAXCACHE_RUN_ID: ${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install
        # In your own project, install its requirements, and jaxcache-cli from its git URL.
        run: pip install .
      - name: Fingerprint
        id: jax
        run: |
          fingerprint=$(jaxcache fingerprint examples/jaxcache.toml)
          echo "fingerprint=$fingerprint" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: |
            jax-cache.tar
            baseline.json
          key: ${{ steps.jax.outputs.fingerprint }}-${{ github.sha }}
          restore-keys: ${{ steps.jax.outputs.fingerprint }}-
      - name: Unpack
        run: if [ -f jax-cache.tar ]; then jaxcache unpack jax-cache.tar; fi
      - name: Warm
        run: jaxcache warm examples/jaxcache.toml -j 2
      - name: Test
        # A pull request must not grow a function by over 10% of what the last push left.
        run: |
          if [ "$GITHUB_EVENT_NAME" = pull_request ] && [ -f baseline.json ]; then set -- --baseline baseline.json; fi
          jaxcache run --fail-on-miss "$@" -- python examples/train.py
          if [ "$GITHUB_EVENT_NAME" = push ]; then jaxcache profile --json > baseline.json; fi
      - name: Pack what this job used
        run: |
          jaxcache prune --unused
          jaxcache pack -o jax-cache.tar
