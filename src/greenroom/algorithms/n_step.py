"""N-step transitions, which carry a reward back several steps in one update."""

import numpy as np

from greenroom.algorithms.batching import map_arrays
from greenroom.core.spec import EXTRINSIC_REWARD
from greenroom.core.transition import Experience

STEP_COUNT = "step_count"
"""The key in `Experience.rewards` of the number of steps that each reward sums: the exponent of the discount."""


def convert_to_n_step(experience: Experience, max_step_count: int, discount: float) -> Experience:
    """Extend each transition of `[time, column, ...]` over the next ones, up to the end of its segment or column."""
    experience = map_arrays(np.asarray, experience)
    step_rewards, (rollout_length, column_count) = experience.rewards[EXTRINSIC_REWARD], experience.terminal.shape
    first_times, columns = np.indices((rollout_length, column_count))
    last_times, rewards = first_times, step_rewards
    for offset in range(1, max_step_count):
        is_extended = ~experience.is_segment_end[last_times, columns] & (last_times + 1 < rollout_length)
        last_times = last_times + is_extended
        rewards = rewards + is_extended * np.float32(discount**offset) * step_rewards[last_times, columns]
    return experience._replace(
        rewards={EXTRINSIC_REWARD: rewards, STEP_COUNT: (last_times - first_times + 1).astype(np.float32)},
        next_observations=tuple(values[last_times, columns] for values in experience.next_observations),
        next_masks=experience.next_masks[last_times, columns],
        terminal=experience.terminal[last_times, columns],
    )
