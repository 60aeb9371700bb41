"""Selection of the CPU or GPU on which a run computes."""

from contextlib import AbstractContextManager

import jax

from greenroom.core.errors import GreenroomError
from greenroom.utils.xla import configure_jax, override_jax_config


def list_gpus() -> list[jax.Device]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]


@configure_jax()  # The first device query creates JAX's backends, which by default reserve most of a GPU's memory.
def find_device(name: str, benefits_from_gpu: bool) -> jax.Device:
    """Return the device for `name`: auto, cpu, gpu or cuda. The last two may end in `:N`, a GPU index."""
    if name == "cpu" or (name == "auto" and not (benefits_from_gpu and list_gpus())):
        return jax.local_devices(backend="cpu")[0]
    if (index := int(name.partition(":")[2] or 0)) >= len(gpus := list_gpus()):
        install_advice = 'On Linux with an NVIDIA GPU, run pip install ".[cuda]" in the Greenroom clone'
        remedy = "GPU indices start at 0" if gpus else install_advice
        raise GreenroomError(
            f"The device {name} is not available: JAX finds {len(gpus)} GPU(s). {remedy}. "
            "Or choose the device cpu, with --device (for learn, --torch-device)."
        )
    return gpus[index]


def use_device(device: jax.Device) -> AbstractContextManager[None]:
    """Set the default device of the whole process: `jax.default_device` would not affect the update threads."""
    return override_jax_config("jax_default_device", device)
