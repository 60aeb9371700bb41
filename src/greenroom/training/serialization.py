"""Converts trees of arrays to and from the named tensors of a checkpoint. Field names are the stored keys."""

import logging
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from greenroom.algorithms.replay_buffer import ReplayBuffer
from greenroom.core.errors import GreenroomError
from greenroom.core.types import JsonObject, PyTree
from greenroom.training.checkpoint import REPLAY_PREFIX
from greenroom.utils.arrays import is_random_key, to_numpy

_REWARD_SIGNAL_NAMES = ("curiosity", "rnd", "gail")
_SIGNAL_NETWORK_KEYS = ("hidden", "image_encoder", "normalize_observations", "use_actions", "use_vail")
_POLICY_PARTS = {"policy", "batch_norm"}
_CRITIC_PARTS = {
    "critic", "target_critic", "critic_optimizer_state", "critics", "target_critics", "critic_statistics",
    "optimizer_states",
}  # fmt: skip

logger = logging.getLogger(__name__)


def flatten_tree(tree: PyTree) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for name, leaf in _get_named_leaves(tree).items():
        if isinstance(leaf, ReplayBuffer):
            tensors |= {f"{name}/{key}": column for key, column in leaf.to_arrays().items()}
        else:
            tensors[name] = np.asarray(to_numpy(leaf), order="C")
    return tensors


def restore_tree[Tree](prefix: str, template: Tree, tensors: Mapping[str, np.ndarray]) -> Tree:
    """Return the tensors under `prefix` in the structure of `template`. Every leaf must be present."""
    leaves = _get_named_leaves({prefix: template})
    return _unflatten(template, [_restore_leaf(name, leaf, tensors) for name, leaf in leaves.items()])


def restore_train_state[State](
    template: State, tensors: Mapping[str, np.ndarray], reinitialized_parts: Collection[str] | None
) -> State:
    """Restore every part of the state except `reinitialized_parts`. A part is a field, or one reward signal.

    With None, as when starting from another run's weights, restore the policy and whichever other parts fit.
    """
    leaves, names_by_part = _get_named_leaves({"train_state": template}), dict[str, list[str]]()
    for name in leaves:
        part = name.replace("/reward_signals/", "/").replace("/batch_norm/critic_", "/critic_").split("/")[1]
        names_by_part.setdefault(part, []).append(name)
    has_replay, skipped_parts = any(name.startswith(REPLAY_PREFIX) for name in tensors), []
    for part, names in names_by_part.items():
        is_reinitialized = part in (reinitialized_parts or ())
        try:
            if part == "replay" or not is_reinitialized:  # A replay buffer is kept if it still fits.
                leaves |= {name: _restore_leaf(name, leaves[name], tensors) for name in names}
                continue
        except GreenroomError:
            if part in _POLICY_PARTS or (reinitialized_parts is not None and not is_reinitialized):
                raise
        skipped_parts += [part] if part != "replay" or has_replay else []
    if skipped_parts:
        logger.warning("The checkpoint's policy is kept. These parts are reinitialized: %s.", ", ".join(skipped_parts))
    return _unflatten(template, list(leaves.values()))


def find_reinitialized_parts(saved_settings: JsonObject, settings: JsonObject) -> set[str]:
    """Return the parts of the training state that a change of settings invalidates."""

    def has_group_changed(name: str, keys: Sequence[str] = ()) -> bool:
        before, after = saved_settings.get(name), settings.get(name)
        if before and after:
            return any(before.get(key) != after.get(key) for key in keys)
        return bool(before) != bool(after)

    parts = {name for name in _REWARD_SIGNAL_NAMES if has_group_changed(name, _SIGNAL_NETWORK_KEYS)}
    if has_group_changed("cloning"):
        parts.add("cloning")
    # A critic has one output for each reward signal.
    is_sharing_changed = saved_settings.get("shared_critic", False) != settings.get("shared_critic", False)
    if is_sharing_changed or any(map(has_group_changed, _REWARD_SIGNAL_NAMES)):
        parts |= _CRITIC_PARTS
    sequence_keys = ("sequence", "rollout") if settings.get("memory") else ()
    is_sequence_changed = any(saved_settings.get(key) != settings.get(key) for key in sequence_keys)
    is_sequence_changed |= any(map(has_group_changed, _REWARD_SIGNAL_NAMES))  # They change the effective n_step.
    return parts | ({"replay"} if is_sequence_changed or not saved_settings.get("save_replay", True) else set())


def _restore_leaf(name: str, leaf: PyTree, tensors: Mapping[str, np.ndarray]) -> PyTree:
    if isinstance(leaf, ReplayBuffer):
        columns = {key.removeprefix(f"{name}/"): tensors[key] for key in tensors if key.startswith(f"{name}/")}
        expected_columns = leaf.to_arrays()
        if extra_keys := columns.keys() - expected_columns.keys():
            raise _create_mismatch_error(f"{name}/{min(extra_keys)}", is_missing=False)
        for key, expected in expected_columns.items():
            if key not in columns or columns[key].shape[1:] != expected.shape[1:]:
                raise _create_mismatch_error(f"{name}/{key}", is_missing=key not in columns)
        return leaf.from_arrays(columns)
    tensor, expected = tensors.get(name), to_numpy(leaf)
    if tensor is None or (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
        raise _create_mismatch_error(name, is_missing=tensor is None)
    if is_random_key(leaf):
        return jax.random.wrap_key_data(jax.numpy.asarray(tensor), impl=jax.random.key_impl(leaf))
    return tensor


def _create_mismatch_error(name: str, is_missing: bool) -> GreenroomError:
    return GreenroomError(
        f"The checkpoint does not fit: the array {name} {'is missing' if is_missing else 'has another shape'}, so the "
        "environment's spaces or settings.yaml have changed. Undo that change, or start a new run in another directory."
    )


def _get_named_leaves(tree: PyTree) -> dict[str, PyTree]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _unflatten[Tree](template: Tree, leaves: list[PyTree]) -> Tree:
    tree: Tree = jax.tree.unflatten(jax.tree.structure(template), leaves)
    return tree
