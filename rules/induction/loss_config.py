"""Configurations of the imitation loss. Only episode scores show which is best, so several are tried."""

from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.policies import Network

# The standard deviation of a mutation of the logarithm of an output's weight.
_LOG_WEIGHT_STD = 0.7
# The probability that a mutation toggles each flag of an elite configuration.
_FLIP_PROBABILITY = 0.25


class LossConfig(NamedTuple):
    """The settings of an `ImitationLoss`.

    Attributes:
        output_weights: The relative weight of each output.
        ignores_no_op_continuous_outputs: Whether continuous outputs are ignored on turns where every discrete output
            has its default value.
        uses_power_scaling: Whether errors are measured on the dataset's `target_signature` instead of linearly.
        uses_margins: Whether a wrong choice costs less where the teacher network's margin is small.
    """

    output_weights: Float64Array
    ignores_no_op_continuous_outputs: bool = False
    uses_power_scaling: bool = False
    uses_margins: bool = True


class LossConfigSampler:
    """A source of mutated loss configurations, which varies only the flags that can affect `dataset`."""

    def __init__(self, dataset: ImitationDataset) -> None:
        is_discrete = [bool(output.choices) for output in dataset.signature.outputs.values()]
        is_applicable = {
            "ignores_no_op_continuous_outputs": any(is_discrete) and not all(is_discrete),
            "uses_power_scaling": dataset.target_signature != dataset.signature,
            "uses_margins": any(is_discrete) and isinstance(dataset.teacher, Network),
        }
        self.default_config = LossConfig(np.ones(len(is_discrete)))
        self._flags = [name for name in is_applicable if is_applicable[name]]
        self._untested_flags = list(self._flags)
        self._rng = dataset.arena.rng

    def mutate_config(self, config: LossConfig, is_elite: bool) -> LossConfig:
        """Return a variant of `config`. The first calls toggle one flag each, and later calls mutate at random.

        `is_elite` means that `config` was selected in an earlier round, and lowers the toggle probability.
        """
        if self._untested_flags:
            return _toggle_flags(config, [self._untested_flags.pop(0)])
        log_changes = _LOG_WEIGHT_STD * self._rng.standard_normal(len(config.output_weights))
        # The square root shrinks the weights towards 1, so that noisy wins do not concentrate weight on one output.
        output_weights = np.sqrt(config.output_weights) * np.exp(log_changes)
        toggled_flags = [name for name in self._flags if self._rng.random() < (_FLIP_PROBABILITY if is_elite else 0.5)]
        if not toggled_flags and len(output_weights) <= 1:
            return config
        return _toggle_flags(config._replace(output_weights=output_weights), toggled_flags)


def _toggle_flags(config: LossConfig, flag_names: list[str]) -> LossConfig:
    updates: dict[str, Any] = {name: not getattr(config, name) for name in flag_names}
    return config._replace(**updates)
