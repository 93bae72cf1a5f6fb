#!/bin/sh
# Trains the example model cold and then warm, in a throwaway cache, and looks at what that left.
set -eu
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export JAX_COMPILATION_CACHE_DIR="$scratch/cache" XDG_CACHE_HOME="$scratch"

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

show jaxcache run -- python examples/train.py
show jaxcache run --fail-on-miss -- python examples/train.py
show jaxcache run -- python examples/train.py --batch 48
show jaxcache why
show jaxcache ls
show jaxcache explain train_step
show jaxcache verify
show jaxcache prune --max-size 200k
