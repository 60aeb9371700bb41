"""Convolutional image encoders, with the layers of the five `vis_encode_type` values of ML-Agents."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from greenroom.core.errors import GreenroomError
from greenroom.core.spec import Sensor
from greenroom.core.types import Array
from greenroom.networks.fused_ops import LEAKY_RELU_SLOPE, FusedOp, jit_as_fused_op
from greenroom.networks.layers import Layer, dense, init_linear_layer


class ConvolutionShape(NamedTuple):
    channels: int
    kernel_size: int
    stride: int


CONVOLUTIONS: dict[str, list[ConvolutionShape]] = {
    "simple": [ConvolutionShape(16, 8, 4), ConvolutionShape(32, 4, 2)],
    "nature_cnn": [ConvolutionShape(32, 8, 4), ConvolutionShape(64, 4, 2), ConvolutionShape(64, 3, 1)],
    "match3": [ConvolutionShape(35, 3, 1), ConvolutionShape(144, 3, 1)],
    "fully_connected": [],
}
RESNET_CHANNELS = (16, 32, 32)
MIN_IMAGE_SIZE = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 1}


def create_image_encoder(sensor: Sensor, kind: str, width: int, rng: np.random.Generator) -> "ConvNet | ResNet":
    """Return an encoder from `[batch, channels, rows, columns]` to `[batch, width]`."""
    image_size = min(sensor.shape[1:])
    if kind == "auto":
        kind = "simple" if image_size >= MIN_IMAGE_SIZE["simple"] else "fully_connected"
    if image_size < MIN_IMAGE_SIZE[kind]:
        supported = ", ".join(name for name, min_size in MIN_IMAGE_SIZE.items() if min_size <= image_size)
        raise GreenroomError(
            f"The image '{sensor.name}' is {sensor.shape[1]} x {sensor.shape[2]}, but the encoder {kind} needs "
            f"at least {MIN_IMAGE_SIZE[kind]} x {MIN_IMAGE_SIZE[kind]}. Enlarge the image, or set image_encoder "
            f"(vis_encode_type in an ML-Agents file) to one of: {supported}."
        )
    return ResNet(sensor, width, rng) if kind == "resnet" else ConvNet(sensor, CONVOLUTIONS[kind], width, rng)


@jit_as_fused_op(FusedOp("leaky_relu"))
def leaky_relu(values: jax.Array) -> jax.Array:
    activations: jax.Array = jax.nn.leaky_relu(values, LEAKY_RELU_SLOPE)
    return activations


@jit_as_fused_op(FusedOp("max_pool"))
def max_pool(images: jax.Array) -> jax.Array:
    """Pool 3 x 3 windows with stride 2. Uses slices, because the gradient of XLA's pooling is slow on a CPU."""
    for axis in (2, 3):
        length = images.shape[axis] - 2
        shifted = (jax.lax.slice_in_dim(images, start, start + length, 2, axis) for start in range(3))
        images = functools.reduce(jnp.maximum, shifted)
    return images


@functools.cache
def create_convolution(
    stride: int, padding: int, has_leaky_relu: bool = False
) -> Callable[[Array, Array, Array], jax.Array]:
    """Return a channels-first 2D convolution, for a square kernel whose size is a multiple of `stride`.

    It is one matrix product and some shifts. Inside a compiled loop, XLA's convolution is ten times slower on a CPU.
    """

    @jit_as_fused_op(FusedOp("convolution", stride, padding, has_leaky_relu))
    def convolve(images: Array, kernel: Array, bias: Array) -> jax.Array:
        padded = jnp.pad(images, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        batch_size, input_channels, height, width = padded.shape
        output_channels, _, kernel_size, _ = kernel.shape
        tap_count, depth = kernel_size // stride, input_channels * stride**2
        row_count, column_count = height // stride, width // stride
        # Space-to-depth: each stride x stride block becomes one pixel, which leaves a convolution of stride 1.
        blocks = padded[:, :, : row_count * stride, : column_count * stride]
        blocks = blocks.reshape(batch_size, input_channels, row_count, stride, column_count, stride)
        blocks = blocks.transpose(0, 2, 4, 1, 3, 5).reshape(batch_size, row_count, column_count, depth)
        weights = kernel.reshape(output_channels, input_channels, tap_count, stride, tap_count, stride)
        output_height, output_width = row_count - tap_count + 1, column_count - tap_count + 1
        windows = [
            (slice(None), slice(top, top + output_height), slice(left, left + output_width))
            for top, left in product(range(tap_count), repeat=2)
        ]
        if depth < output_channels:  # Shift whichever has fewer channels, the input or the output.
            patches = jnp.concatenate([blocks[window] for window in windows], axis=3)
            outputs = _multiply_per_pixel(patches, weights.transpose(2, 4, 1, 3, 5, 0).reshape(-1, output_channels))
        else:
            products = _multiply_per_pixel(blocks, weights.transpose(1, 3, 5, 2, 4, 0).reshape(depth, -1))
            terms = jnp.split(products, tap_count**2, axis=3)
            outputs = jnp.asarray(sum(term[window] for term, window in zip(terms, windows, strict=True)))
        outputs = outputs + bias
        return (leaky_relu(outputs) if has_leaky_relu else outputs).transpose(0, 3, 1, 2)

    return convolve


def _multiply_per_pixel(pixels: jax.Array, matrix: Array) -> jax.Array:
    """Multiply `[batch, rows, columns, inputs]` by `[inputs, outputs]`."""
    return (pixels.reshape(-1, len(matrix)) @ matrix).reshape(*pixels.shape[:3], matrix.shape[1])


def _init_kernel(
    input_channels: int, output_channels: int, kernel_size: int, gain: float, rng: np.random.Generator
) -> Layer:
    weight, bias = init_linear_layer(input_channels * kernel_size**2, output_channels, gain, rng)
    return weight.T.reshape(output_channels, input_channels, kernel_size, kernel_size), bias


def _flatten_images(images: Array) -> Array:
    return images.reshape(images.shape[0], math.prod(images.shape[1:]))


class ConvNet(eqx.Module):
    """Unpadded convolutions and one dense layer, each followed by a leaky ReLU."""

    kernels: tuple[Layer, ...]
    output_layer: Layer
    strides: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, sensor: Sensor, convolutions: Sequence[ConvolutionShape], width: int, rng: np.random.Generator
    ) -> None:
        channels, *image_shape = sensor.shape
        kernels = []
        for output_channels, kernel_size, stride in convolutions:
            kernels.append(_init_kernel(channels, output_channels, kernel_size, 1, rng))
            channels, image_shape = output_channels, [(size - kernel_size) // stride + 1 for size in image_shape]
        self.kernels = tuple(kernels)
        self.strides = tuple(convolution.stride for convolution in convolutions)
        self.output_layer = init_linear_layer(channels * math.prod(image_shape), width, 1.41, rng)

    def __call__(self, images: Array) -> jax.Array:
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            images = create_convolution(stride, 0, has_leaky_relu=True)(images, *kernel)
        return leaky_relu(dense(_flatten_images(images), *self.output_layer))


class ResNet(eqx.Module):
    """The IMPALA ResNet. Each stage is a convolution, max pooling and two residual blocks."""

    stages: tuple[tuple[Layer, ...], ...]
    output_layer: Layer

    def __init__(self, sensor: Sensor, width: int, rng: np.random.Generator) -> None:
        channels, *image_shape = sensor.shape
        stages = []
        for output_channels in RESNET_CHANNELS:
            input_channels = (channels, *[output_channels] * 4)
            stages.append(tuple(_init_kernel(count, output_channels, 3, 0.6, rng) for count in input_channels))
            channels, image_shape = output_channels, [(size - 3) // 2 + 1 for size in image_shape]
        self.stages = tuple(stages)
        self.output_layer = init_linear_layer(channels * math.prod(image_shape), width, 1.41, rng)

    def __call__(self, images: Array) -> jax.Array:
        convolve, swish = create_convolution(1, 1), jax.nn.silu
        for input_kernel, *block_kernels in self.stages:
            images = max_pool(convolve(images, *input_kernel))
            for first_kernel, second_kernel in (block_kernels[:2], block_kernels[2:]):
                images = images + convolve(swish(convolve(swish(images), *first_kernel)), *second_kernel)
        features: jax.Array = jax.nn.relu(dense(_flatten_images(swish(images)), *self.output_layer))
        return features
