"""The settings of the learned reward signals and of auxiliary behavioral cloning."""

from typing import Annotated

from pydantic import Field

from greenroom.core.fields import Count, Fraction, Name, NonNegative, Number, Positive, SettingsModel
from greenroom.core.types import FloatOrder
from greenroom.networks.settings import ImageEncoder, LayerWidths


class SignalSettings(SettingsModel):
    strength: Number = 0.05
    """Coefficient of this signal's rewards (`strength` in ML-Agents)."""
    discount: Fraction = 0.99
    """Discount factor of this signal's rewards (`gamma` in ML-Agents)."""
    learning_rate: NonNegative = 3e-4
    """Constant learning rate of this signal's model."""
    hidden: Annotated[LayerWidths, Field(min_length=1)] = (64, 64)
    """Hidden layer widths of this signal's model (`hidden_units` and `num_layers` in ML-Agents)."""
    image_encoder: ImageEncoder = "auto"
    """Image encoder of this signal's model (`vis_encode_type` in ML-Agents)."""
    normalize_observations: bool | None = None
    """Observation normalization for this signal's model (`normalize` in ML-Agents). By default as for the policy."""


class CuriositySettings(SignalSettings):
    pass


class RNDSettings(SignalSettings):
    pass


class DemonstrationSettings(SettingsModel):
    recording: Name
    """Demonstrations: a `.demo` file or a directory of them (`demo_path` in ML-Agents)."""
    float_order: FloatOrder = "auto"
    """Axis order of uncompressed images in the demonstrations: `hwc` from ML-Agents 3.0.0 to 4.0.0, `chw` from later
    ones."""


class GAILSettings(SignalSettings, DemonstrationSettings):
    strength: Number = 1
    use_actions: bool = True
    """The discriminator receives the action and the termination flag, as well as the observation."""
    use_vail: bool = False
    """Add a variational bottleneck, which stabilizes the discriminator (VAIL; Peng et al., 2019)."""
    pays_for_living: bool = False
    """Do not bootstrap this signal's value past a termination, as in ML-Agents. This adds a survival bias."""


class CloningSettings(DemonstrationSettings):
    strength: NonNegative = 0.5
    """Learning rate of cloning, as a fraction of `learning_rate` (`strength` in ML-Agents)."""
    fade: Positive | None = None
    """Fraction of the run over which that rate decays to 0 (`steps` / `max_steps` in ML-Agents). By default, never."""
    minibatch: Count | None = None
    """Minibatch size (`batch_size` in ML-Agents). By default the algorithm's."""
    epochs: Annotated[Count, Field(le=1000)] = 3
    """Epochs after each update (`num_epoch` in ML-Agents). SAC and actor-critic cap it at the update's own steps."""
    samples: Count | None = None
    """Maximum demonstration steps in one epoch (`samples_per_update` in ML-Agents)."""
