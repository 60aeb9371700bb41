"""MA-POCA (Cohen et al., 2022): PPO with a centralized critic and a counterfactual baseline."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.algorithms.base import OnPolicySettings, UpdateMetrics
from greenroom.algorithms.batching import flatten_time_axis, make_recurrent_input
from greenroom.algorithms.critic import Critic, CriticParams, ValueEstimates
from greenroom.algorithms.ppo import PPO
from greenroom.algorithms.ppo_settings import PPOSettings
from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Spec
from greenroom.core.transition import Experience, Teammates
from greenroom.core.types import Array, Observations
from greenroom.networks.attention import AttentionPooling, apply_per_entity
from greenroom.networks.distributions import encode_action
from greenroom.networks.encoders import Normalizer, ObservationEncoder, normalize_observations
from greenroom.networks.layers import HiddenLayers, Layer, dense, init_hidden_layer
from greenroom.networks.policy import PolicyParams
from greenroom.networks.torso import LSTM, RecurrentInput


class GroupTorso(eqx.Module):
    """Self-attention over the members of a group."""

    encoder: ObservationEncoder
    observation_embedding: Layer
    observation_action_embedding: Layer
    pooling: AttentionPooling
    hidden: HiddenLayers
    lstm: LSTM | None
    width: int = eqx.field(static=True)

    def __init__(self, spec: Spec, settings: OnPolicySettings, rng: np.random.Generator) -> None:
        self.encoder, width = ObservationEncoder(spec, settings, rng), (*settings.hidden, 64)[0]
        action_width = len(spec.continuous) + spec.choices
        self.observation_embedding = init_hidden_layer(self.encoder.width, width, settings, rng)
        self.observation_action_embedding = init_hidden_layer(self.encoder.width + action_width, width, settings, rng)
        self.pooling = AttentionPooling(width, rng)
        self.hidden = HiddenLayers([width + 1, *settings.hidden], settings, rng)
        self.lstm = LSTM(self.hidden.width, settings, rng) if settings.memory else None
        self.width = settings.memory // 2 if settings.memory else self.hidden.width

    def encode_members(
        self, normalizer: Normalizer, observations: Observations, teammates: Teammates, is_agent_present: Array
    ) -> tuple[Array, Array]:
        """Return features `[rows, members, width]` and a presence mask `[rows, members]`, with the agent first."""
        group_observations = tuple(
            jnp.concatenate([agent[:, None], others], axis=1)
            for agent, others in zip(observations, teammates.observations, strict=True)
        )
        present = jnp.concatenate([is_agent_present[:, None], teammates.present], axis=1).astype(jnp.float32)
        features, _ = self.encoder(normalize_observations(normalizer, flatten_time_axis(group_observations)))
        return features.reshape(*present.shape, -1), present

    def __call__(
        self, members: Array, present: Array, teammate_actions: Array | None, recurrent_input: RecurrentInput
    ) -> tuple[Array, Array | None]:
        """Return the features and the recurrent state of the value or, with `teammate_actions`, of the baseline."""
        if teammate_actions is None:
            embeddings = apply_per_entity(members, self.observation_embedding)
        else:
            teammates = jnp.concatenate([members[:, 1:], teammate_actions], axis=2)
            teammate_embeddings = apply_per_entity(teammates, self.observation_action_embedding)
            agent_embedding = apply_per_entity(members[:, :1], self.observation_embedding)
            embeddings = jnp.concatenate([agent_embedding, teammate_embeddings], axis=1)
        # Pooling takes a mean, which would hide the number of members.
        log_count = jnp.log(jnp.maximum(present.sum(axis=1, keepdims=True), 1))
        features = self.hidden(jnp.concatenate([self.pooling(jax.nn.silu(embeddings), present), log_count], axis=1))
        if self.lstm is None:
            return features, None
        memory = self.lstm(features, recurrent_input)
        return memory[:, : self.width], memory


class GroupCritic(Critic[GroupTorso]):
    """Returns bootstrap from the group's value, so an agent that terminates early is credited with later rewards.

    The baseline is conditioned on the teammates' actions, so the advantage is the agent's own contribution.
    """

    def _build_torso(self, rng: np.random.Generator) -> tuple[GroupTorso, int]:
        torso = GroupTorso(self._policy.spec, self._settings, rng)
        return torso, torso.width

    def estimate_values(self, params: CriticParams, policy_params: PolicyParams, batch: Experience) -> ValueEstimates:
        assert batch.next_teammates is not None
        torso, head = self.layout.unpack(params.weights)
        values, baselines, memory = self._predict_normalized(params.weights, policy_params, batch)
        members, present = torso.encode_members(
            policy_params.normalizer, batch.next_observations, batch.next_teammates, ~batch.terminal
        )
        next_values = dense(torso(members, present, None, RecurrentInput(memory))[0], *head)
        values, next_values, baselines = map(params.returns.denormalize, (values, next_values, baselines))
        return ValueEstimates(values, next_values, baselines, ~present.any(axis=1), memory)

    def compute_loss(
        self, weights: Array, policy_params: PolicyParams, batch: Experience, targets: Array
    ) -> tuple[Array, UpdateMetrics]:
        values, baselines, _ = self._predict_normalized(weights, policy_params, batch)
        value_loss, baseline_loss = jnp.square(values - targets).mean(), jnp.square(baselines - targets).mean()
        return (value_loss + baseline_loss / 2) / 2, {"value_loss": value_loss, "baseline_loss": baseline_loss}

    def _predict_normalized(
        self, weights: Array, policy_params: PolicyParams, batch: Experience
    ) -> tuple[Array, Array, Array | None]:
        """Return the normalized values and baselines, and the recurrent state after each row."""
        assert batch.teammates is not None and batch.teammates.action is not None
        torso, head = self.layout.unpack(weights)
        recurrent_input = make_recurrent_input(batch, self._window_length)
        members, present = torso.encode_members(
            policy_params.normalizer, batch.observations, batch.teammates, jnp.ones_like(batch.terminal)
        )
        value_features, memory = torso(members, present, None, recurrent_input)
        teammate_actions = encode_action(self._policy.spec, batch.teammates.action)
        baseline_features, _ = torso(members, present, teammate_actions, recurrent_input)
        return dense(value_features, *head), dense(baseline_features, *head), memory


class POCA(PPO):
    uses_groups = True

    def __init__(self, spec: Spec, settings: PPOSettings, agent_count: int) -> None:
        if settings.shared_critic:
            raise GreenroomError(
                "shared_critic = true is invalid with poca, whose critic observes the whole group while the actor "
                "observes one agent. Remove shared_critic, or use --algo ppo."
            )
        super().__init__(spec, settings, agent_count)

    def _get_critic_class(self) -> type[GroupCritic]:
        return GroupCritic

    def _summarize_estimates(self, estimates: ValueEstimates) -> UpdateMetrics:
        return super()._summarize_estimates(estimates) | {"baseline": estimates.baselines[..., 0].mean()}
