"""Search spaces that map vectors to networks, for the evolution strategy."""

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray
from ..imitation.targets import encode_targets
from ..policies import Constant, Network, Signature
from ..policies.network import Scaling, count_output_units

_BIAS_SCALE = 0.4
_WHITENING_EXPONENT = 0.35  # 0.5 would decorrelate the inputs completely


class WhitenedNetworkSpace:
    """Network weights, scaled so that standard normal noise changes a typical preactivation by about 1.

    Correlated inputs are partially whitened, because their differences often matter most. Inputs that are constant in
    `sample_inputs`, indexed [input, row], get zero weight.
    """

    def __init__(
        self, signature: Signature, sample_inputs: FloatArray, hidden_unit_count: int, scaling: Scaling | None = None
    ) -> None:
        self.signature = signature
        self.scaling = scaling or Scaling.of(sample_inputs)
        self.hidden_unit_count = hidden_unit_count
        self.dimension_count = Network.weight_count(signature, hidden_unit_count)
        self._input_count = len(sample_inputs)
        standardized = self.scaling.standardize_inputs(sample_inputs)
        covariance = standardized.T @ standardized / max(len(standardized), 1)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        is_varying = np.diag(covariance) > 1e-12
        whitening_matrix = (
            (eigenvectors * (eigenvalues + 0.1) ** -_WHITENING_EXPONENT)
            @ eigenvectors.T
            * np.outer(is_varying, is_varying)
        )
        self._whitening_matrix = whitening_matrix / (
            np.sqrt(np.trace(whitening_matrix @ covariance @ whitening_matrix)) or 1
        )

    def decode_networks(self, points: Float64Array) -> Network:
        """Return a population with one network for each row of `points`."""
        population = Network.from_vectors(self.signature, self.scaling, self.hidden_unit_count, points)
        input_count = self._input_count
        for layer in (population.hidden_weights, population.output_weights):
            layer[:, :, :input_count] = layer[:, :, :input_count] @ self._whitening_matrix
            layer[:, :, -1] *= _BIAS_SCALE
        population.output_weights[:, :, input_count:-1] *= 2 / np.sqrt(max(self.hidden_unit_count, 1))
        # Center the hidden activations, since sigmoid(0) is 0.5.
        population.output_weights[:, :, -1] -= population.output_weights[:, :, input_count:-1].sum(axis=2) / 2
        return population

    def encode_network(self, network: Network) -> Float64Array:
        """Return the point of `network`, which must have this space's signature and hidden unit count."""
        input_count = self._input_count
        scaling = network.scaling
        hidden_weights = network.hidden_weights[0].astype(np.float64)
        output_weights = network.output_weights[0].astype(np.float64)
        output_weights[:, -1] += output_weights[:, input_count:-1].sum(axis=1) / 2
        output_weights[:, input_count:-1] /= 2 / np.sqrt(max(self.hidden_unit_count, 1))
        for layer in (hidden_weights, output_weights):
            bias_shift = layer[:, :input_count] @ ((self.scaling.center - scaling.center) / scaling.scale)
            weights = layer[:, :input_count] * (self.scaling.scale / scaling.scale)
            layer[:, -1] = (layer[:, -1] + bias_shift) / _BIAS_SCALE
            layer[:, :input_count] = weights @ np.linalg.pinv(self._whitening_matrix)
        return np.concatenate([hidden_weights.ravel(), output_weights.ravel()])

    def sample_initial_point(
        self, constant_policy: Constant | None, rng: np.random.Generator, margin_fraction: float = 0.15
    ) -> Float64Array:
        """Return a point whose outputs approximate `constant_policy`, or each output's midpoint if it is None.

        The hidden units have random input weights and zero output weights. Each output is at least `margin_fraction` of
        its range from its bounds, where the sigmoid saturates.
        """
        output_weights = np.zeros((count_output_units(self.signature), self._input_count + self.hidden_unit_count + 1))
        if constant_policy:
            # A large bias toward one choice would outweigh the perturbations, so no other choice would be explored.
            margins = [
                0.45 if parameter.choices else margin_fraction
                for parameter in self.signature.outputs.values()
                for _ in parameter.choices or [0]
            ]
            targets = encode_targets(self.signature, constant_policy.values.T)[0].clip(margins, 1 - np.array(margins))
            output_weights[:, -1] = np.log(targets / (1 - targets)) / _BIAS_SCALE
        return np.concatenate(
            [2 * rng.standard_normal(self.dimension_count - output_weights.size), output_weights.ravel()]
        )


class WeightOffsetSpace:
    """The networks with the shape and input scaling of `network`, which is the origin of the space."""

    def __init__(self, network: Network, sample_inputs: FloatArray) -> None:
        self._network = network
        self._offset_space = WhitenedNetworkSpace(
            network.signature, sample_inputs, network.hidden_unit_count, network.scaling
        )
        self.dimension_count = self._offset_space.dimension_count

    def decode_networks(self, points: Float64Array) -> Network:
        population = self._offset_space.decode_networks(points)
        population.hidden_weights += self._network.hidden_weights
        population.output_weights += self._network.output_weights
        return population


def add_linear_offsets(network: Network, offsets: FloatArray) -> Network:
    """Return copies of `network` with `offsets` added to the input-to-output weights and output biases.

    `offsets` is indexed [member, output unit, weight], with the bias last.
    """
    population = network.select(np.zeros(len(offsets), int))
    population.output_weights[:, :, : offsets.shape[2] - 1] += offsets[:, :, :-1]
    population.output_weights[:, :, -1] += offsets[:, :, -1]
    return population


NetworkSearchSpace = WhitenedNetworkSpace | WeightOffsetSpace
