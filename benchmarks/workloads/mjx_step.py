"""One jitted step of MJX's humanoid: a single large program. Needs mujoco-mjx."""

import warnings
from importlib import resources

import jax
import mujoco
from mujoco import mjx

# NumPy 2.6 warns inside MJX, and direct mode refuses a trace that warns.
warnings.filterwarnings("ignore", "np.append converted", FutureWarning)
humanoid = mujoco.MjModel.from_xml_path(str(resources.files(mjx) / "test_data/humanoid/humanoid.xml"))
model = mjx.put_model(humanoid)
stepped = jax.jit(mjx.step)(model, mjx.make_data(model))
print(stepped.qpos.tolist())
