import jax.numpy as jnp
import numpy as np
import pytest

from greenroom.networks.batch_norm import BatchNorm
from greenroom.networks.layers import MLP, ParameterLayout
from greenroom.networks.settings import NetworkSettings

LAYOUT = ParameterLayout(lambda rng: MLP([3, 5, 4, 2], 1, NetworkSettings(activation="relu"), rng))
BATCH_NORM = BatchNorm(LAYOUT, lambda network: [network.hidden], lambda network: [network.head])
RNG = np.random.default_rng(0)
VECTOR = jnp.asarray(RNG.normal(size=LAYOUT.size + 9), jnp.float32)
INPUTS = jnp.asarray(RNG.normal(3, 2, (40, 3)), jnp.float32)


def test_folded_network_equals_the_training_network_and_unfolds_to_it():
    network, get_statistics = BATCH_NORM.unpack_for_training(VECTOR)
    expected, statistics = np.asarray(network(INPUTS)), get_statistics()
    first_layer = np.asarray(INPUTS) @ np.asarray(VECTOR[:15]).reshape(3, 5)
    assert np.asarray(statistics)[:, :5] == pytest.approx(np.array([first_layer.mean(0), first_layer.var(0)]), rel=1e-4)
    folded = BATCH_NORM.fold(VECTOR, statistics)
    assert np.asarray(LAYOUT.unpack(folded)(INPUTS)) == pytest.approx(expected, abs=1e-4)
    unfolded = BATCH_NORM.unfold(folded, BATCH_NORM.split(VECTOR)[1], statistics)
    assert np.asarray(unfolded) == pytest.approx(np.asarray(VECTOR), abs=1e-4)


def test_each_unit_gets_weights_of_norm_one_and_keeps_its_bias_and_scale():
    weights, scales = BATCH_NORM.split(np.asarray(BATCH_NORM.normalize_weights(VECTOR)))
    network, original = LAYOUT.unpack(weights), LAYOUT.unpack(np.asarray(VECTOR[: LAYOUT.size]))
    for (weight, bias), (original_weight, original_bias) in zip(
        (*network.hidden.layers, network.head), (*original.hidden.layers, original.head), strict=True
    ):
        assert weight == pytest.approx(original_weight / np.linalg.norm(original_weight, axis=0), abs=1e-6)
        assert np.array_equal(bias, original_bias)
    assert np.array_equal(scales, VECTOR[LAYOUT.size :])
