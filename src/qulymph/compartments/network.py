"""A perceptron with one hidden layer, in NumPy: importing torch takes longer than a fit."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]

_BATCH_SIZE = 256
_LEARNING_RATE = 0.01


class Network(NamedTuple):
    """The parameters for D inputs, H hidden units and C classes."""

    hidden_weight: FloatArray
    """(D, H)."""
    hidden_bias: FloatArray
    """(H,)."""
    output_weight: FloatArray
    """(H, C)."""
    output_bias: FloatArray
    """(C,)."""

    def compute_hidden(self, inputs: FloatArray) -> FloatArray:
        """Return the (N, H) activations for (N, D) `inputs`."""
        return np.asarray(np.maximum(inputs @ self.hidden_weight + self.hidden_bias, 0))

    def classify_hidden(self, hidden: FloatArray) -> FloatArray:
        """Return (N, C) probabilities for (N, H) activations."""
        logits = hidden @ self.output_weight + self.output_bias
        exponentials = np.exp((logits - logits.max(1, keepdims=True)).clip(-30))
        return np.asarray(exponentials / exponentials.sum(1, keepdims=True))

    def predict(self, inputs: FloatArray) -> FloatArray:
        """Return (N, C) probabilities for (N, D) `inputs`."""
        return self.classify_hidden(self.compute_hidden(inputs))


def average_networks(networks: list[Network]) -> Network:
    """Return one network whose logits are the mean of the logits of `networks`."""
    return Network(
        np.hstack([network.hidden_weight for network in networks]),
        np.hstack([network.hidden_bias for network in networks]),
        np.vstack([network.output_weight for network in networks]) / np.float32(len(networks)),
        np.mean([network.output_bias for network in networks], 0),
    )


def fit_network(
    get_inputs: Callable[[NDArray[np.int64]], FloatArray],
    is_allowed: NDArray[np.bool_],
    sample_weights: NDArray[np.float64],
    rng: np.random.Generator,
    *,
    hidden_size: int,
    step_count: int,
    weight_decay: float,
) -> Network:
    """Train with Adam on batches that are drawn in proportion to the (N,) `sample_weights`.

    `get_inputs` returns the augmented (B, D) inputs of (B,) sample indices. The loss is the
    negative log of the total probability of the classes in the (N, C) mask `is_allowed`.
    """
    probabilities = sample_weights / sample_weights.sum()
    batches = rng.choice(len(probabilities), (step_count, _BATCH_SIZE), p=probabilities)
    input_size = get_inputs(batches[0]).shape[1]
    class_count = is_allowed.shape[1]
    network = Network(
        rng.standard_normal((input_size, hidden_size), np.float32) * 0.5 * input_size**-0.5,
        np.zeros(hidden_size, np.float32),
        rng.standard_normal((hidden_size, class_count), np.float32) * 0.1,
        np.zeros(class_count, np.float32),
    )
    means = [np.zeros_like(parameter) for parameter in network]
    variances = [np.zeros_like(parameter) for parameter in network]
    for step, indices in enumerate(batches, 1):
        inputs = get_inputs(indices)
        hidden = network.compute_hidden(inputs)
        predicted = network.classify_hidden(hidden)
        targets = predicted * is_allowed[indices]
        logit_gradient = (predicted - targets / targets.sum(1, keepdims=True)) / _BATCH_SIZE
        hidden_gradient = logit_gradient @ network.output_weight.T * (hidden > 0)
        gradients = (
            inputs.T @ hidden_gradient + weight_decay * network.hidden_weight,
            hidden_gradient.sum(0),
            hidden.T @ logit_gradient + weight_decay * network.output_weight,
            logit_gradient.sum(0),
        )
        bias_correction = (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        rate = _LEARNING_RATE * bias_correction * (1 - (step - 1) / step_count)
        for parameter, gradient, mean, variance in zip(
            network, gradients, means, variances, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            variance += 0.01 * (gradient**2 - variance)
            parameter -= rate * mean / (np.sqrt(variance) + 1e-8)
            # Weight decay takes unused weights to subnormal values, on which arithmetic is slow.
            parameter[np.abs(parameter) < 1e-12] = 0
    return network
