"""NumPyro's NUTS on a small hierarchical model: about 200 small programs. Needs numpyro."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def model(group, observed):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfCauchy(5))
    noise = numpyro.sample("noise", dist.Exponential(1))
    with numpyro.plate("groups", 8):
        effect = numpyro.sample("effect", dist.Normal(mean, spread))
    numpyro.sample("observed", dist.Normal(effect[group], noise), obs=observed)


random = np.random.default_rng(0)
group = random.integers(8, size=80)
chain = MCMC(NUTS(model), num_warmup=200, num_samples=200, progress_bar=False)
chain.run(jax.random.key(0), group, group + random.normal(size=80))
print({name: np.asarray(draws).sum().item() for name, draws in chain.get_samples().items()})
