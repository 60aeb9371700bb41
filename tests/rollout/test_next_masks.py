import jax.numpy as jnp
import numpy as np
import pytest
from helpers import collect_rollout, create_collector, create_learner
from probes import ConstantRewardScene

from greenroom import Outcome


class AlternatingMask(ConstantRewardScene):
    """The final state's mask differs from those of the last decision and of the next episode's first."""

    limit = 3

    def allowed(self, state):
        return jnp.stack([state % 2 == 0, state % 2 == 1])

    def step(self, state, action, key):
        return Outcome(state + 1, 0.0)


@pytest.mark.parametrize("live", [False, True])
def test_next_masks_at_a_truncation_are_those_of_the_final_state(live):
    learner = create_learner(AlternatingMask.spec, agents=2, rollout=6)
    experience = collect_rollout(create_collector(AlternatingMask(), learner, 2, live), learner).experience
    assert np.asarray(experience.next_masks)[:, 0].astype(int).tolist() == [[0, 1], [1, 0], [0, 1]] * 2
