"""Probe scenes, whose true values and optimal actions are known."""

import jax
import jax.numpy as jnp

from greenroom import Bounds, Branch, Outcome, Scene, Sensor, Spec

ONE_NUMBER = (Sensor("number", (1,)),)


class ConstantRewardScene(Scene):
    """Gives the same reward at every step. Episodes end only by truncation."""

    spec = Spec(ONE_NUMBER, branches=(Branch(2),))
    limit: int = 5
    reward: float = 1.0

    def start(self, key):
        return 0.0

    def observe(self, state):
        return state

    def step(self, state, action, key):
        return Outcome(state, self.reward)


class Corridor(ConstantRewardScene):
    """Terminates after three steps, of which only the last is rewarded."""

    def step(self, state, action, key):
        return Outcome(state + 1, self.reward * (state == 2), state == 2)


class TwoOrFive(ConstantRewardScene):
    """A bandit with rewards 2 and 5."""

    def step(self, state, action, key):
        return Outcome(state, self.reward * jnp.where(action == 1, 5.0, 2.0), True)


class DelayedRewardScene(ConstantRewardScene):
    """Action 0 earns 1 at once, and action 1 earns 2 a step later."""

    def step(self, state, action, key):
        is_waiting = (state == 0) & (action == 1)
        return Outcome(state + 1, jnp.where(state == 1, 2.0, 1.0 - is_waiting), ~is_waiting)


class Mirror(ConstantRewardScene):
    """Rewards copying the observed sign with a continuous action and a branch. Branch 2's best value is masked."""

    spec = Spec(ONE_NUMBER, (Bounds(2, 7),), (Branch(2), Branch(3, start=10)))

    def start(self, key):
        return jax.random.rademacher(key, (), jnp.float32)

    def allowed(self, state):
        return jnp.array([1, 1, 1, 1, 0])

    def step(self, state, action, key):
        (amount,), (side, bonus) = action
        return Outcome(state, -((amount - 4.5 - state) ** 2) + (side == (state > 0)) + (bonus - 10), True)


class Poisoned(ConstantRewardScene):
    """Its observation or its reward becomes NaN after step 600, which short evaluations never reach."""

    limit: int = 1000
    in_reward: bool = False

    def observe(self, state):
        return jnp.where((state > 600) & (not self.in_reward), jnp.nan, 0)

    def step(self, state, action, key):
        return Outcome(state + 1, jnp.where((state > 600) & self.in_reward, jnp.nan, 0))
