"""A simulator that combines several scenarios. The factor `scenario` selects one for each episode."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..bridge.errors import TurnlinkError
from ..bridge.protocol.description import Description, Factor
from ..bridge.protocol.step_data import (
    Columns,
    EndedEpisodes,
    EpisodeStarts,
    Simulator,
    State,
    StepRequest,
    StepResponse,
)

SCENARIO_FACTOR = "scenario"


def merge_descriptions(descriptions: Mapping[str, Description]) -> Description:
    """Return the first of `descriptions`, restricted to the factors that all share, plus the factor `scenario`.

    Squad names and defaults are kept only if they are equal in all descriptions.

    Raises:
        TurnlinkError: If the descriptions differ in their columns or parameter names.
    """
    (first_name, first_description), *other_descriptions = descriptions.items()
    for name, description in other_descriptions:
        if (
            description.columns != first_description.columns
            or description.parameters.keys() != first_description.parameters.keys()
        ):
            raise TurnlinkError(
                f"scenario: {name} and {first_name} declare different state columns or parameters; "
                "expected the same in all scenarios"
            )
    shared_factors = {
        factor_name: factor
        for factor_name, factor in first_description.factors.items()
        if all(factor_name in description.factors for _, description in other_descriptions)
    }
    squad_names = first_description.squad_names
    if any(description.squad_names != squad_names for _, description in other_descriptions):
        squad_names = ()
    squad_defaults = first_description.squad_defaults
    if any(description.squad_defaults != squad_defaults for _, description in other_descriptions):
        squad_defaults = {}
    factors = shared_factors | {SCENARIO_FACTOR: Factor(choices=tuple(descriptions))}
    return replace(first_description, factors=factors, squad_names=squad_names, squad_defaults=squad_defaults)


def split_factors_by_scenario(
    scenario_names: list[str], factors: Columns, case_count: int
) -> Iterator[tuple[str, Any, Columns]]:
    """Yield the name, row indices and remaining factor columns of each scenario that `factors` selects.

    Without a `scenario` column, all `case_count` rows select the first of `scenario_names`.
    """
    scenario_column = factors.get(SCENARIO_FACTOR, np.full(case_count, scenario_names[0]))
    for name in scenario_names:
        if len(rows := np.flatnonzero(scenario_column == name)):
            yield name, rows, {path: column[rows] for path, column in factors.items() if path != SCENARIO_FACTOR}


class MultiScenarioSimulator:
    """A simulator that routes each episode to the simulator of its scenario, and concatenates the responses."""

    def __init__(self, simulators: Mapping[str, Simulator]) -> None:
        self.description = merge_descriptions({name: simulator.description for name, simulator in simulators.items()})
        self.capacity = min(simulator.capacity for simulator in simulators.values())
        self._simulators = simulators
        self._controlled_counts = dict.fromkeys(simulators, 0)

    def step(self, request: StepRequest) -> StepResponse:
        starts_by_scenario = {}
        if start := request.start:
            for name, rows, factors in split_factors_by_scenario(
                list(self._simulators), start.factors, len(start.episode)
            ):
                starts_by_scenario[name] = EpisodeStarts(start.episode[rows], start.seed[rows], factors)
        responses = []
        offset = 0
        for name, simulator in self._simulators.items():
            values = request.values[:, offset : offset + self._controlled_counts[name]].copy()
            offset += self._controlled_counts[name]
            response = simulator.step(request._replace(values=values, start=starts_by_scenario.get(name)))
            responses.append(response)
            self._controlled_counts[name] = (
                0 if response.running is None else int(response.running.get_controlled_mask(self.description).sum())
            )
        running_states = [response.running for response in responses if response.running is not None]
        ended_batches = [response.ended for response in responses if response.ended is not None]
        return StepResponse(
            State.concatenate_states(running_states) if running_states else None,
            _concatenate_ended_episodes(ended_batches) if ended_batches else None,
        )


def _concatenate_ended_episodes(batches: list[EndedEpisodes]) -> EndedEpisodes:
    states = [batch.state for batch in batches if batch.state is not None]
    episode_ids = np.concatenate([batch.episode for batch in batches])
    outcomes = np.hstack([batch.outcomes for batch in batches])
    return EndedEpisodes(episode_ids, outcomes, State.concatenate_states(states) if states else None)
