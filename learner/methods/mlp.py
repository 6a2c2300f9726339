"""`mlp`: a multilayer perceptron trained by imitation (section 5.2 of Abbass and Barlow's report)."""

import warnings
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval
from threadpoolctl import threadpool_limits

from ..imitation.dataset import ImitationDataset
from ..imitation.targets import encode_targets
from ..policies import Network
from ..policies.network import Scaling
from .dagger import DaggerMethod

_MAX_TRAINING_ROWS = 6000
_MIN_TARGET = 2e-4  # small, because values near 0 can differ greatly in effect; see `apply_power_scaling`


@dataclass
class MlpMethod(DaggerMethod):
    """Fits a network with one hidden layer of `hidden_units` sigmoid units by DAgger."""

    hidden_units: Annotated[int, Interval(ge=1, le=256)] = 12

    def fit_student(self, dataset: ImitationDataset) -> Network:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPRegressor

        rng = dataset.arena.rng
        row_count = dataset.turns.row_count
        row_indices = rng.choice(row_count, min(row_count, _MAX_TRAINING_ROWS), replace=False)
        scaling = Scaling.of(dataset.turns.inputs)
        targets = encode_targets(dataset.signature, dataset.turns.outputs[:, row_indices]).clip(_MIN_TARGET, 0.99)
        target_logits = np.log(targets / (1 - targets))  # the inverse of the output sigmoid
        regressor = MLPRegressor(
            hidden_layer_sizes=[self.hidden_units],
            activation="logistic",
            solver="lbfgs",
            max_iter=150,
            random_state=rng.integers(2**31),
        )
        with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regressor.fit(
                scaling.standardize_inputs(dataset.turns.inputs[:, row_indices]),
                target_logits if target_logits.shape[1] > 1 else target_logits[:, 0],
            )
        hidden_weights, output_weights = (
            np.vstack(layer).T for layer in zip(regressor.coefs_, regressor.intercepts_, strict=True)
        )
        # The regressor has no input-to-output connections, so those weights are 0.
        output_weights = np.pad(output_weights, ((0, 0), (len(scaling.center), 0)))
        return Network(dataset.signature, scaling, hidden_weights[None], output_weights[None])
