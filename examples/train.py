"""Trains the model for a few steps. It knows nothing of jaxcache."""

import argparse
import time

import model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--steps", type=int, default=5)
arguments = parser.parse_args()

started = time.perf_counter()
params, batch = model.initial_params(), model.make_batch(arguments.batch)
repeats = float(model.repeats(batch))
for _ in range(arguments.steps):
    params, loss = model.train_step(params, batch, 0.1)
print(f"loss {float(loss):.4f}, repeats {repeats:.0%}, {time.perf_counter() - started:.3f} s")
