"""The settings of SAC."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from greenroom.algorithms.base import RLSettings, SequenceLength
from greenroom.algorithms.batching import round_up_to_windows
from greenroom.core.fields import Count, Fraction, Integer, NonNegative, Number, Positive
from greenroom.core.spec import Spec
from greenroom.networks.settings import LayerWidths

STEPS_PER_UPDATE = 64
DISCRETE_N_STEP = 4
RECURRENT_ENTROPY = 0.3
"""Keeps the policy random until the LSTMs have found a cue. From a lower value it can collapse before that."""


class SACSettings(RLSettings):
    # Fewer steps than the usual million, because each costs a gradient step. Fewer agents finish more episodes in them.
    default_run_settings: ClassVar[Mapping[str, object]] = {"steps": 200_000, "agents": 8}

    hidden: LayerWidths = (128, 128)
    activation: Literal["relu", "tanh", "swish"] = "relu"
    gradient_limit: Positive | None = None
    batch_norm: bool = True
    """Batch normalization in the hidden layers, with each unit's weights kept at norm 1, as in CrossQ and XQC."""
    normalize_returns: bool = True
    """Divide rewards by the running scale of the discounted return, for any reward scale (like `norm_reward` in
    Stable-Baselines3)."""
    rollout: Count | None = None
    """Steps per agent per update (`train_freq` in Stable-Baselines3). By default 64 / `agents`, or one `sequence`."""
    minibatch: Count = 128
    """Minibatch size (`batch_size` in Stable-Baselines3 and ML-Agents)."""
    sequence: SequenceLength = 16
    """With `memory`, the LSTM's unroll length (`sequence_length` in ML-Agents)."""
    learning_rate: Positive = 1e-3
    """Initial learning rate of Adam, for the actor, the critics and the entropy coefficient (`policy_lr` and `q_lr` in
    CleanRL)."""
    final_learning_rate_ratio: Fraction = 0.3
    """Fraction of `learning_rate` at which `schedule` ends."""
    update_every: Positive = 1
    """Environment steps per gradient step: the inverse update-to-data ratio (`train_freq` / `gradient_steps` in
    Stable-Baselines3, `steps_per_update` in ML-Agents)."""
    actor_update_every: Count = 2
    """Gradient steps of the critics for each one of the actor (`policy_delay` in Stable-Baselines3's TD3,
    `policy_frequency` in CleanRL)."""
    n_step: Annotated[Count, Field(le=100)] | None = None
    """Steps of reward in each target before it bootstraps. By default 4 with discrete actions, and otherwise 1. It is 1
    with `memory`, `curiosity`, `rnd` or `gail` (`n_steps` in Stable-Baselines3)."""
    twin_reduction: Literal["min", "mean"] | None = None
    """How the two critics' values are combined. By default `min`, or `mean` if all actions are discrete."""
    background_updates: bool = True
    """Update while the environment takes the next rollout, which then uses a policy one update old. A seed still
    repeats a run. A compiled scene's steps take no time, so it always waits for the update."""
    signals_update_every: Positive | None = None
    """Steps per gradient step of the reward signals' models (`reward_signal_steps_per_update` in ML-Agents). By
    default `update_every`."""
    replay: Count | None = None
    """Replay buffer size (`buffer_size` in Stable-Baselines3 and ML-Agents). By default 1M steps, or at most 1 GiB."""
    save_replay: bool = True
    """Save the replay buffer in checkpoints, for resuming (`save_replay_buffer` in ML-Agents)."""
    learning_starts: Integer = 1024
    """Steps collected before training (`learning_starts` in Stable-Baselines3, `buffer_init_steps` in ML-Agents)."""
    tau: Fraction = 0.01
    """Polyak averaging coefficient of the target critics (`tau` in Stable-Baselines3 and ML-Agents)."""
    entropy: NonNegative = 0.01
    """Initial entropy coefficient, tuned unless 0 (`ent_coef` in Stable-Baselines3, `alpha` and `autotune` in CleanRL,
    `init_entcoef` in ML-Agents). With `memory`, by default 0.3."""
    entropy_per_action: Annotated[Number, Field(lt=math.log(2))] = -0.48
    """Target entropy of each continuous action, on the range -1 to 1. The default is a Gaussian's with standard
    deviation 0.15 (`target_entropy` in Stable-Baselines3 is the sum over the actions)."""
    discrete_entropy_ratio: Fraction = 0.2
    """Target entropy of each discrete action, as a fraction of the maximum that its mask allows."""

    def resolve(self, agent_count: int) -> Self:
        default_length = math.ceil(max(STEPS_PER_UPDATE, self.update_every) / agent_count)
        if self.memory:
            rollout_length = round_up_to_windows(self.rollout or max(default_length, self.sequence), self.sequence)
        else:
            rollout_length = self.rollout or default_length
        entropy = RECURRENT_ENTROPY if self.memory and "entropy" not in self.model_fields_set else self.entropy
        return self.model_copy(update={"rollout": rollout_length, "entropy": entropy})

    def get_n_step(self, spec: Spec) -> int:
        return 1 if self._needs_single_steps() else self.n_step or (DISCRETE_N_STEP if spec.branches else 1)

    def _needs_single_steps(self) -> bool:
        """An LSTM and the models of reward signals read consecutive observations."""
        return bool(self.memory or self.curiosity or self.rnd or self.gail)

    def get_rollout_length(self) -> int:
        return self.rollout or 1

    def get_minibatch_size(self) -> int:
        return self.minibatch

    def check_unused(self, user_set_names: Collection[str]) -> None:
        if not self.memory:
            self._reject_if_changed("sequence", user_set_names, "without memory", "Set memory")
        if self._needs_single_steps() and self.n_step != 1:
            self._reject_if_changed("n_step", user_set_names, "with memory, curiosity, rnd or gail", "Remove those")
        if self.batch_norm:
            self._reject_if_changed("initializer", user_set_names, "with batch_norm", "Set batch_norm to false")
        if self.schedule == "constant":
            reason, remedy = "with schedule = constant", "Set schedule to linear or cosine"
            self._reject_if_changed("final_learning_rate_ratio", user_set_names, reason, remedy)
