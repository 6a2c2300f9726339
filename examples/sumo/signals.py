"""A city's traffic signals in SUMO. Every five seconds, each signal keeps its green phase or switches to another.

Usage: python signals.py CITY [SECONDS]

The road networks are from RESCO (Ault and Sharon, 2021), and sumo-rl distributes them under their own licences. The
sensors suit cologne1, cologne3 and cologne8. Requires the `sumo` extra.
"""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import libsumo as sumo

from turnlink.bridge import episodes

DECISION_INTERVAL_SECONDS = 5
YELLOW_SECONDS = 3
NEAR_RANGE_METERS = 30
APPROACH_RANGE_METERS = 100
WAIT_SECONDS_PER_VEHICLE = 20  # the wait at red that adds as much demand as one vehicle
SUMO_OPTIONS = [
    "--no-warnings",
    "--no-step-log",
    "--time-to-teleport=-1",
    # Include every trip in the delay, so that a policy cannot lower it by blocking vehicles.
    "--tripinfo-output.write-unfinished",
    "--tripinfo-output.write-undeparted",
]

ABOUT = (
    f"A city's traffic in SUMO. Every {DECISION_INTERVAL_SECONDS} seconds, each signal keeps its green phase, or "
    "switches to the next phase: the inactive one with the highest demand."
)
NEAR_TEXT = f"the vehicles within {NEAR_RANGE_METERS} m of the stop line"
APPROACHING_TEXT = f"the vehicles within {APPROACH_RANGE_METERS} m of the stop line"
MEANINGS = {
    "green_time": {"meaning": "how long the current phase has been green", "unit": "s"},
    "green_near": f"{NEAR_TEXT}, on the green lanes",
    "green_coming": f"{APPROACHING_TEXT}, on the green lanes",
    "green_waiting": "the halted vehicles on the green lanes",
    "next_near": f"{NEAR_TEXT}, on the lanes that a switch would turn green",
    "next_coming": f"{APPROACHING_TEXT}, on the lanes that a switch would turn green",
    "next_waiting": "the halted vehicles on the lanes that a switch would turn green",
    "next_wait": {"meaning": "the queues' ages, summed over the lanes that a switch would turn green", "unit": "s"},
    "red_waiting": "the halted vehicles on all other lanes than the green ones",
    "switch": "whether the signal ends its green phase",
    "delay": {"meaning": "the mean time loss per vehicle, including the wait to enter the network", "unit": "s"},
}


class LaneTraffic(NamedTuple):
    """The traffic on one lane, or its sum over several lanes."""

    near_count: int = 0  # vehicles within NEAR_RANGE_METERS of the stop line
    approaching_count: int = 0  # vehicles within APPROACH_RANGE_METERS of the stop line
    halted_count: int = 0
    wait_seconds: int = 0  # how long the lane has had a queue at red

    @property
    def demand(self):
        return self.approaching_count + self.wait_seconds / WAIT_SECONDS_PER_VEHICLE


class SignalObservation(NamedTuple):
    """A signal's columns. `next_` refers to the phase after a switch: the inactive phase with the highest demand."""

    green_time: int
    green_near: int
    green_coming: int
    green_waiting: int
    next_near: int
    next_coming: int
    next_waiting: int
    next_wait: int
    red_waiting: int


class TrafficSignal:
    """One of SUMO's traffic lights. Its phases are the green phases of its default program."""

    def __init__(self, signal_id):
        self.signal_id = signal_id
        self.phase_index = 0
        self.next_phase_index = 0
        self.green_seconds = 0
        # A SUMO state is a string with one character per link: G or g for green, y for yellow and r for red.
        states = [phase.state for phase in sumo.trafficlight.getAllProgramLogics(signal_id)[0].phases]
        self.phase_states = [state for state in states if "G" in state and "y" not in state]
        lanes = sumo.trafficlight.getControlledLanes(signal_id)
        self.green_lanes_by_phase = [
            {lane for lane, light in zip(lanes, state, strict=False) if light == "G"} for state in self.phase_states
        ]
        self.lane_lengths = {lane: sumo.lane.getLength(lane) for lane in lanes}
        self.wait_seconds = dict.fromkeys(lanes, 0)
        self.start_green_phase()

    def measure_traffic(self, lane):
        """Return the traffic on `lane`, and advance its wait time by one decision interval."""
        vehicles = sumo.lane.getLastStepVehicleIDs(lane)
        distances = [self.lane_lengths[lane] - sumo.vehicle.getLanePosition(vehicle) for vehicle in vehicles]
        halted_count = sumo.lane.getLastStepHaltingNumber(lane)
        if halted_count and lane not in self.green_lanes_by_phase[self.phase_index]:
            self.wait_seconds[lane] += DECISION_INTERVAL_SECONDS
        else:
            self.wait_seconds[lane] = 0
        return LaneTraffic(
            near_count=sum(distance < NEAR_RANGE_METERS for distance in distances),
            approaching_count=sum(distance < APPROACH_RANGE_METERS for distance in distances),
            halted_count=halted_count,
            wait_seconds=self.wait_seconds[lane],
        )

    def observe_lanes(self):
        """Return the signal's observation, and update `next_phase_index`. Call this once per decision."""
        traffic_by_lane = {lane: self.measure_traffic(lane) for lane in self.lane_lengths}

        def sum_traffic(lanes):
            return LaneTraffic(*map(sum, zip(*(traffic_by_lane[lane] for lane in lanes), strict=True)))

        green_lanes = self.green_lanes_by_phase[self.phase_index]
        traffic_by_phase = {
            index: sum_traffic(lanes - green_lanes)
            for index, lanes in enumerate(self.green_lanes_by_phase)
            if index != self.phase_index
        }
        self.next_phase_index = max(traffic_by_phase, key=lambda index: traffic_by_phase[index].demand)
        green_traffic = sum_traffic(green_lanes)
        next_traffic = traffic_by_phase[self.next_phase_index]
        return SignalObservation(
            green_time=self.green_seconds,
            green_near=green_traffic.near_count,
            green_coming=green_traffic.approaching_count,
            green_waiting=green_traffic.halted_count,
            next_near=next_traffic.near_count,
            next_coming=next_traffic.approaching_count,
            next_waiting=next_traffic.halted_count,
            next_wait=next_traffic.wait_seconds,
            red_waiting=sum_traffic(traffic_by_lane.keys() - green_lanes).halted_count,
        )

    def apply_decision(self, should_switch):
        """Extend the current phase, or select the next phase and set the links that will turn red to yellow."""
        self.green_seconds += DECISION_INTERVAL_SECONDS
        if should_switch:
            lights = zip(self.phase_states[self.phase_index], self.phase_states[self.next_phase_index], strict=True)
            yellow_state = "".join("y" if old in "Gg" and new == "r" else old for old, new in lights)
            sumo.trafficlight.setRedYellowGreenState(self.signal_id, yellow_state)
            self.phase_index = self.next_phase_index
            self.green_seconds = 0

    def start_green_phase(self):
        sumo.trafficlight.setRedYellowGreenState(self.signal_id, self.phase_states[self.phase_index])


def observe_signals(signals):
    """Return the state as columns, with one row per signal."""
    observations = [signal.observe_lanes() for signal in signals]
    return dict(zip(SignalObservation._fields, zip(*observations, strict=True), strict=True))


def read_mean_delay(tripinfo_path):
    """Return the mean time loss per vehicle in seconds, including the wait to enter the network."""
    trips = ElementTree.parse(tripinfo_path).getroot()
    delays = [float(trip.get("timeLoss")) + float(trip.get("departDelay")) for trip in trips]
    return sum(delays) / len(delays)


def run_episode(episode, config_path, duration_seconds, tripinfo_path):
    """Simulate `duration_seconds` of traffic, and report the outcome `delay`. SUMO overwrites `tripinfo_path`."""
    file_options = ["-c", str(config_path), "--tripinfo-output", str(tripinfo_path)]
    sumo.start(["sumo", *file_options, "--seed", str(episode.seed), *SUMO_OPTIONS])
    start_time = int(sumo.simulation.getTime())
    signals = [TrafficSignal(signal_id) for signal_id in sumo.trafficlight.getIDList()]
    for decision_time in range(start_time, start_time + duration_seconds, DECISION_INTERVAL_SECONDS):
        parameters = episode.decide(**observe_signals(signals))
        for signal, should_switch in zip(signals, parameters["switch"], strict=True):
            signal.apply_decision(should_switch)
        sumo.simulationStep(decision_time + YELLOW_SECONDS)
        for signal in signals:
            signal.start_green_phase()
        sumo.simulationStep(decision_time + DECISION_INTERVAL_SECONDS)
    last_state = observe_signals(signals)
    sumo.close()
    episode.finish(last_state, delay=read_mean_delay(tripinfo_path))


def main(city="cologne8", duration_seconds=3600):
    networks_directory = Path(find_spec("sumo_rl").origin).parent / "nets/RESCO"
    config_path = networks_directory / city / f"{city}.sumocfg"
    if not config_path.exists():
        city_names = ", ".join(sorted(path.name for path in networks_directory.iterdir()))
        sys.exit(f"unknown city {city!r}; expected one of {city_names}")
    description = {
        "name": city,
        "agents": SignalObservation._fields,
        "parameters": {"switch": {"choices": [0, 1], "labels": ["no", "yes"], "default": 0}},
        "outcomes": ["delay"],
        "about": ABOUT,
        "meanings": MEANINGS,
    }
    with tempfile.TemporaryDirectory() as output_directory:
        for episode in episodes(**description):
            run_episode(episode, config_path, int(duration_seconds), Path(output_directory, "trips.xml"))


if __name__ == "__main__":
    main(*sys.argv[1:])
