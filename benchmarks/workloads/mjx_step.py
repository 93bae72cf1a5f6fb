"""One jitted step of MJX's humanoid: a single large program. Needs mujoco-mjx."""

from importlib import resources

import jax
import mujoco
from mujoco import mjx

humanoid = mujoco.MjModel.from_xml_path(str(resources.files(mjx) / "test_data/humanoid/humanoid.xml"))
model = mjx.put_model(humanoid)
stepped = jax.jit(mjx.step)(model, mjx.make_data(model))
print(stepped.qpos.tolist())
