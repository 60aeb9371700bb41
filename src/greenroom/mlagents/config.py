"""The schema and the defaults of an ML-Agents configuration, as of its trainer 1.1.0."""

from typing import Annotated, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    GetPydanticSchema,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from greenroom.core.fields import Count, Fraction, Integer, NonNegative, Number, Positive, SettingsModel

Schedule = Literal["constant", "linear"]
NonNegativeInteger = Annotated[Integer, Field(ge=0)]
RestartLimit = Annotated[Integer, Field(ge=-1)]
Int32 = Annotated[Integer, Field(ge=-1, lt=2**31)]
_VALIDATED_BY_READER = GetPydanticSchema(lambda _, handler: handler(object))
"""Marks a field whose class depends on another field. config_reader selects the class and validates the value."""


class Section(SettingsModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class LenientSection(Section):
    """ML-Agents ignores unknown keys in these sections, so working files have them."""

    model_config = ConfigDict(extra="allow")

    @model_serializer(mode="wrap")
    def _drop_unknown_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in dump(self).items() if name in type(self).model_fields}


class PPOHyperparameters(Section):
    batch_size: Count = 1024
    buffer_size: Count = 10_240
    learning_rate: NonNegative = 3e-4
    beta: Number = 0.005
    epsilon: Positive = 0.2
    lambd: Fraction = 0.95
    num_epoch: Count = 3
    shared_critic: bool = False
    learning_rate_schedule: Schedule = "linear"
    beta_schedule: Schedule = "linear"
    epsilon_schedule: Schedule = "linear"

    @model_validator(mode="before")
    @classmethod
    def _default_to_learning_rate_schedule(cls, values: object) -> object:
        if isinstance(values, dict) and "learning_rate_schedule" in values:
            return dict.fromkeys(["beta_schedule", "epsilon_schedule"], values["learning_rate_schedule"]) | values
        return values


class POCAHyperparameters(PPOHyperparameters):
    shared_critic: bool = Field(False, exclude=True)


class SACHyperparameters(Section):
    learning_rate: NonNegative = 3e-4
    learning_rate_schedule: Schedule = "constant"
    batch_size: Count = 128
    buffer_size: Count = 50_000
    buffer_init_steps: NonNegativeInteger = 0
    tau: Fraction = 0.005
    steps_per_update: Positive = 1
    save_replay_buffer: bool = True  # ML-Agents' default, false, loses the buffer at every resume.
    init_entcoef: Positive = 1
    reward_signal_steps_per_update: Positive = 1

    @model_validator(mode="before")
    @classmethod
    def _default_to_steps_per_update(cls, values: object) -> object:
        if isinstance(values, dict) and "steps_per_update" in values:
            return {"reward_signal_steps_per_update": values["steps_per_update"]} | values
        return values


type Hyperparameters = PPOHyperparameters | SACHyperparameters
HYPERPARAMETERS: dict[str, type[Hyperparameters]] = {
    "ppo": PPOHyperparameters,
    "sac": SACHyperparameters,
    "poca": POCAHyperparameters,
}


class Memory(LenientSection):
    sequence_length: Count = 64
    memory_size: Annotated[Count, Field(multiple_of=2)] = 128


class Network(LenientSection):
    normalize: bool = False
    hidden_units: Count = 128
    num_layers: NonNegativeInteger = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = "simple"
    memory: Memory | None = None
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False


class RewardSignal(Section):
    gamma: Fraction = 0.99
    strength: Number = 1
    network_settings: Network = Field(default_factory=Network)


class Curiosity(RewardSignal):
    learning_rate: NonNegative = 3e-4
    encoding_size: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_hidden_units_to_encoding_size(cls, values: object) -> object:
        if isinstance(values, dict) and values.get("encoding_size"):
            return {"network_settings": {"hidden_units": values["encoding_size"]}} | values
        return values


class RND(Curiosity):
    learning_rate: NonNegative = 1e-4


class GAIL(Curiosity):
    use_actions: bool = False
    use_vail: bool = False
    demo_path: str


class RewardSignalsSection(Section):
    """Only the reward signals that the file lists are enabled."""

    extrinsic: RewardSignal | None = None
    curiosity: Curiosity | None = None
    rnd: RND | None = None
    gail: GAIL | None = None

    @model_validator(mode="after")
    def _check_no_empty_signal(self) -> Self:
        if empty_names := [name for name in self.model_fields_set if getattr(self, name) is None]:
            raise ValueError(f"has nothing under {empty_names[0]}. Set a gamma and a strength, or remove it")
        return self

    @model_serializer(mode="wrap")
    def _drop_disabled_signals(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in dump(self).items() if value is not None}


class Cloning(LenientSection):
    demo_path: str
    steps: NonNegativeInteger = 0
    strength: NonNegative = 1
    samples_per_update: NonNegativeInteger = 0
    num_epoch: Count | None = None
    batch_size: Count | None = None


class SelfPlay(LenientSection):
    save_steps: Count = 20_000
    team_change: Count = Field(default_factory=lambda values: 5 * values["save_steps"])
    swap_steps: Count = 2000
    window: Count = 10
    play_against_latest_model_ratio: Fraction = 0.5
    initial_elo: Number = 1200


class BehaviorConfig(Section):
    trainer_type: Literal["ppo", "sac", "poca"] = "ppo"
    hyperparameters: Annotated[Hyperparameters, _VALIDATED_BY_READER] = Field(default_factory=PPOHyperparameters)
    """One of `HYPERPARAMETERS`, by `trainer_type`."""
    checkpoint_interval: Count = 500_000
    network_settings: Network = Field(default_factory=Network)
    reward_signals: RewardSignalsSection = Field(default_factory=lambda: RewardSignalsSection(extrinsic=RewardSignal()))
    init_path: str | None = None
    keep_checkpoints: Integer = 5
    even_checkpoints: bool = False
    max_steps: Count = 500_000
    time_horizon: Count = 64
    summary_freq: Count = 50_000
    threaded: bool = False
    self_play: SelfPlay | None = None
    behavioral_cloning: Cloning | None = None


class Constant(Section):
    seed: Int32 = -1
    value: Number = 0


class Uniform(Section):
    seed: Int32 = -1
    min_value: Number = 0
    max_value: Number = 1

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_value > self.max_value:
            raise ValueError("has a min_value above its max_value")
        return self


class Gaussian(Section):
    seed: Int32 = -1
    mean: Number = 1
    st_dev: NonNegative = 1


class MultiRange(Section):
    seed: Int32 = -1
    intervals: Annotated[list[tuple[Number, Number]], Field(min_length=1)] = [(0, 1)]  # noqa: RUF012 (pydantic copies it)

    @model_validator(mode="after")
    def _check_intervals(self) -> Self:
        if any(low > high for low, high in self.intervals):
            raise ValueError("has an interval whose minimum is above its maximum")
        return self


type SamplerParameters = Constant | Uniform | Gaussian | MultiRange
SAMPLERS: dict[str, type[SamplerParameters]] = {
    "constant": Constant,
    "uniform": Uniform,
    "gaussian": Gaussian,
    "multirangeuniform": MultiRange,
}


class SamplerConfig(Section):
    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: Annotated[SamplerParameters, _VALIDATED_BY_READER]
    """One of `SAMPLERS`, by `sampler_type`."""


class Criteria(LenientSection):
    behavior: str
    measure: Literal["reward", "progress"] = "reward"
    min_lesson_length: Annotated[NonNegativeInteger, Field(le=100_000)] = 0
    signal_smoothing: bool = True
    threshold: Number = 0
    require_reset: bool = False

    @model_validator(mode="after")
    def _check_progress_threshold(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("measures progress, so its threshold must be from 0 to 1")
        return self


class Lesson(Section):
    value: SamplerConfig
    name: str
    completion_criteria: Criteria | None = None


class EnvironmentParameter(Section):
    curriculum: list[Lesson]


class EnvSettings(Section):
    env_path: str | None = None
    """The build to start. Without it, Greenroom waits for the Editor."""
    env_args: list[str] | None = None
    """All arguments after this flag are passed to the build."""
    base_port: Annotated[Count, Field(le=65_000)] = 5005
    """The first build's port. The Editor's is 5004."""
    num_envs: Annotated[Count, Field(le=256)] = 1
    """Number of environments: instances of the build that run in parallel."""
    num_areas: Annotated[Count, Field(le=10**6)] = 1
    """Training areas in each instance."""
    timeout_wait: Count = 60
    """Timeout in seconds for the game to connect, and for each step."""
    seed: Int32 = -1
    """Random seed; -1 chooses one at random."""
    max_lifetime_restarts: RestartLimit = 10
    """Restarts allowed for each instance; -1 is no limit."""
    restarts_rate_limit_n: RestartLimit = 1
    """Restarts allowed in each period; -1 is no limit."""
    restarts_rate_limit_period_s: NonNegativeInteger = 60
    """The period of the restart rate limit, in seconds."""


class EngineSettings(Section):
    width: Int32 = 84
    """Width of the build's window, in pixels."""
    height: Int32 = 84
    """Height of the build's window, in pixels."""
    quality_level: Int32 = 5
    """Unity's quality level."""
    time_scale: Annotated[NonNegative, Field(le=10**6)] = 20
    """Unity's Time.timeScale: the simulation speed."""
    target_frame_rate: Int32 = -1
    """Unity's Application.targetFrameRate."""
    capture_frame_rate: Int32 = 60
    """Unity's Time.captureFramerate."""
    no_graphics: bool = False
    """Start builds without rendering."""
    no_graphics_monitor: bool = False
    """Only the first instance renders."""


class CheckpointSettings(Section):
    run_id: str = "ppo"
    """The name of the run directory, inside the results directory."""
    initialize_from: str | None = None
    """Initialize the weights from the run with this id."""
    load_model: bool = False
    """Deprecated: the same as --resume."""
    resume: bool = False
    """Continue the run."""
    force: bool = False
    """Replace the run."""
    train_model: bool = False
    """Deprecated: training is the default."""
    inference: bool = False
    """Run the policy without training or saving."""
    results_dir: str = "results"
    """The directory that holds the runs."""


class TorchSettings(LenientSection):
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU, if there is one, only for images and for large batches."""


class Configuration(Section):
    default_settings: BehaviorConfig | None = None
    behaviors: dict[str, BehaviorConfig] = Field(default_factory=dict)
    env_settings: EnvSettings = Field(default_factory=EnvSettings)
    engine_settings: EngineSettings = Field(default_factory=EngineSettings)
    environment_parameters: dict[str, EnvironmentParameter] | None = None
    checkpoint_settings: CheckpointSettings = Field(default_factory=CheckpointSettings)
    torch_settings: TorchSettings = Field(default_factory=TorchSettings)
    debug: bool = False
