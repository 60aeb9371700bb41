"""The settings of the network architecture."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, field_serializer

from greenroom.core.fields import Count, Integer, Positive, SettingsModel

LayerWidths = Annotated[tuple[Annotated[Count, Field(le=8192)], ...], Field(max_length=32)]
ImageEncoder = Literal["auto", "simple", "nature_cnn", "resnet", "match3", "fully_connected", "none"]


class NetworkSettings(SettingsModel):
    hidden: LayerWidths = (64, 64)
    """Hidden layer sizes of the actor and of the critic, which are separate networks (`net_arch` in
    Stable-Baselines3, `hidden_units` and `num_layers` in ML-Agents)."""
    activation: Literal["relu", "tanh", "swish"] = "tanh"
    """Activation function of the hidden layers (`activation_fn` in Stable-Baselines3)."""
    initializer: Literal["orthogonal", "he", "normal"] = "orthogonal"
    """Weight initialization (`ortho_init` in Stable-Baselines3). `he` gives hidden weights a variance of 2 / inputs,
    and an LSTM the gate biases of ML-Agents.
    `normal` is the article's: standard deviation 0.1, biases 0.1."""
    action_reach: Positive = 1
    """Action scale: the actor output that maps to a continuous action's bound. The initial standard deviation is 1
    in output units."""
    normalize_observations: bool = True
    """Normalize vector observations by their running mean and standard deviation, and clip at 5 (`VecNormalize` and
    `norm_obs` in Stable-Baselines3, `normalize` in ML-Agents). The exported model includes this."""
    image_encoder: ImageEncoder = "auto"
    """CNN for image observations: `simple`, `nature_cnn`, `resnet`, `match3`, `fully_connected` or `none`
    (`vis_encode_type` in ML-Agents). `auto` selects by image size."""
    attention: Annotated[Integer, Field(ge=0, le=2048, multiple_of=4)] = 64
    """Embedding size of the self-attention over entity sets. 0 flattens each set into a vector."""
    goal_conditioning: Literal["hyper", "none"] = "hyper"
    """With `hyper`, a hypernetwork generates the last hidden layer's weights from the goal sensors
    (`goal_conditioning_type` in ML-Agents)."""
    memory: Annotated[Count, Field(le=4096, multiple_of=2)] | None = None
    """Size of the LSTM's recurrent state: half hidden state, half cell state (`memory_size` in ML-Agents, twice
    `lstm_hidden_size` in Stable-Baselines3's RecurrentPPO)."""
    read_as: dict[str, Literal["entities", "image", "goal"]] = Field(default_factory=dict)
    """Observation type by sensor name (`entities`, `image` or `goal`), which a Gymnasium space cannot express."""
    encoder: object = None
    """Custom feature extractor, from Python only: an Equinox module, a function from a random key to one, or a dict
    of them by sensor name (`features_extractor_class` in Stable-Baselines3)."""

    @field_serializer("encoder", when_used="json")
    def _serialize_encoder(self, encoder: object) -> str | None:
        """Store only the names, because a run directory contains no code."""
        if encoder is None or isinstance(encoder, str):
            return encoder
        modules = encoder.values() if isinstance(encoder, Mapping) else [encoder]
        return ", ".join(getattr(module, "__name__", type(module).__name__) for module in modules)
