"""Steps of living agents per CPU second on one core, compared with a scripted battle in magent2."""

import tracemalloc
from pathlib import Path

import numpy as np

from common import measure_throughput, print_table
from turnlink.bridge import InProcess
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories.schedule import Schedule
from turnlink.learner.views import create_view
from turnlink.simulator import load_scenario

BATTLE_PATH = Path(__file__).with_name("battle.scenario.yaml")
BATTLE_TURN_COUNT = 60
# Both are keyed by the number of agents per side. From 81 agents up, the maps have the same density.
MAP_SIZES = {12: 20, 81: 45, 1024: 160, 10_000: 500}
EPISODE_COUNTS = {12: 20_000, 81: 1500, 1024: 100, 10_000: 8}
VALLEY_EPISODE_COUNT = 300


def load_battle(agent_count):
    """Load the battle with `agent_count` agents per side.

    The start areas overlap, so that at every size many agents are in contact throughout an episode.
    """
    map_size = MAP_SIZES[agent_count]
    center = map_size // 2
    spread = round(agent_count**0.5)
    overrides = {
        "map.width": map_size,
        "map.height": map_size,
        "flag.x": center,
        "flag.y": center,
        "turns": BATTLE_TURN_COUNT,
    }
    for squad_name, direction in (("blue", -1), ("red", 1)):
        start = {"x": center + direction * spread // 2, "y": center, "spread": spread}
        overrides |= {f"squads.{squad_name}.count": agent_count, f"squads.{squad_name}.start": start}
    return load_scenario(BATTLE_PATH, overrides)


def load_valley_without_features():
    """Load `valley` without terrain, awareness, waypoints, triggers, thresholds, or multiple hits, shots and steps."""
    squad_overrides = {
        "waypoints": [],
        "triggers": {},
        "hits_to_kill": 1,
        "shots_per_turn": 1,
        "move_range": 1,
        "friend_weight": 0,
        "cluster": 1e6,
        "combat": -1e6,
    }
    overrides = {"terrain": None, "awareness_turns": 0}
    for squad_name in load_scenario("valley").squads:
        overrides |= {f"squads.{squad_name}.{key}": value for key, value in squad_overrides.items()}
    return load_scenario("valley", overrides)


def measure_turnlink_throughput(scenario, episode_count):
    runner = EpisodeRunner(InProcess(scenario.create_simulator()))
    return measure_throughput(
        lambda: runner.run_episodes(Constant(), Schedule(np.arange(episode_count))).outcomes["agent_steps"].sum()
    )


def measure_agent_view(scenario, episode_count):
    """Return the agent view's throughput on recorded states, and the fraction of blue's turns that sense an enemy."""
    runner = EpisodeRunner(InProcess(scenario.create_simulator()))
    states = runner.run_episodes(Constant(), Schedule(np.arange(episode_count)), "everything").frames.states
    view = create_view("agent", scenario.build_description())
    batch_count = max(states.agents.shape[1] // 20_000, 1)
    batches = [states.take_episodes(rows) for rows in np.array_split(np.arange(len(states.episode)), batch_count)]
    observations = view.compute_observations(states)
    contact_fraction = observations.inputs[view.inputs.index("in_contact"), : observations.episode_offsets[-1]].mean()

    def observe_batches():
        return sum(view.compute_observations(batch).episode_offsets[-1] for batch in batches)

    return measure_throughput(observe_batches), contact_fraction


def measure_peak_bytes(scenario):
    """Return the peak memory allocated by a simulator of capacity 1 that runs one episode."""
    tracemalloc.start()
    EpisodeRunner(InProcess(scenario.create_simulator(1))).run_episodes(Constant(), Schedule(np.arange(1)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def measure_magent2_throughput(agent_count):
    """Run magent2's battle through its low-level API, with a scripted NumPy policy.

    An agent attacks an adjacent enemy, or else approaches the visible enemies, or else moves toward the center.
    """
    import magent2
    from magent2.environments.battle.battle import default_reward_args, get_config

    map_size = MAP_SIZES[agent_count]
    rng = np.random.default_rng(0)
    world = magent2.GridWorld(get_config(map_size, False, 0, **default_reward_args))
    handles = world.get_handles()
    first_attack_action, attack_indices = world.get_view2attack(handles[0])
    attack_rows, attack_columns = np.nonzero(attack_indices >= 0)
    moves = np.array([(dx, dy) for dy in range(-2, 3) for dx in range(-2, 3) if dx * dx + dy * dy <= 4])
    view_offsets = np.stack(np.meshgrid(np.arange(-6, 7), np.arange(-6, 7)), axis=-1).reshape(-1, 2).astype(np.float32)
    squads = load_battle(agent_count).squads.values()

    def reset_world():
        world.reset()
        occupied_mask = np.zeros((map_size, map_size), bool)
        for handle, squad in zip(handles, squads, strict=True):
            x, y = np.mgrid[1 : map_size - 1, 1 : map_size - 1].reshape(2, -1)
            start_mask = np.maximum(abs(x - squad.start.x), abs(y - squad.start.y)) <= squad.start.spread
            cells = rng.permutation(np.column_stack([x, y])[start_mask & ~occupied_mask[x, y]])[:agent_count]
            occupied_mask[tuple(cells.T)] = True
            world.add_agents(handle, method="custom", pos=[[x, y, 0] for x, y in cells.tolist()])

    def select_actions(handle):
        enemies = world.get_observation(handle)[0][..., 3]
        directions = enemies.reshape(len(enemies), -1) @ view_offsets + 0.01 * (map_size / 2 - world.get_pos(handle))
        adjacent_enemies = enemies[:, attack_rows, attack_columns]
        attacks = first_attack_action + attack_indices[attack_rows, attack_columns][adjacent_enemies.argmax(axis=1)]
        return np.where(adjacent_enemies.any(axis=1), attacks, (directions @ moves.T).argmax(axis=1)).astype(np.int32)

    def run_episode():
        reset_world()
        agent_step_count = 0
        for _ in range(BATTLE_TURN_COUNT):
            for handle in handles:
                actions = select_actions(handle)
                world.set_action(handle, actions)
                agent_step_count += len(actions)
            if world.step():
                break
            world.clear_dead()
        return agent_step_count

    return measure_throughput(lambda: sum(run_episode() for _ in range(max(2000 // agent_count, 2))))


def measure_army_size(agent_count, episode_count):
    """Return the table row for `agent_count` agents per side."""
    scenario = load_scenario("assault") if agent_count == 12 else load_battle(agent_count)
    throughput = measure_turnlink_throughput(scenario, episode_count)
    magent2_cells = "", ""
    if agent_count < 10_000:
        magent2_throughput = measure_magent2_throughput(agent_count)
        magent2_cells = f"{magent2_throughput / 1e6:.2f}M", f"{throughput / magent2_throughput:.0f}"
    view_throughput, contact_fraction = measure_agent_view(scenario, max(episode_count // 20, 1))
    return (
        f"{agent_count:,}",
        f"{contact_fraction:.0%}",
        f"{throughput / 1e6:.1f}M",
        *magent2_cells,
        f"{view_throughput / 1e6:.1f}M",
        f"{measure_peak_bytes(scenario) / 1e6:.1f}",
    )


def main():
    rows = [measure_army_size(agent_count, episode_count) for agent_count, episode_count in EPISODE_COUNTS.items()]
    header = ("agents per side", "in contact", "turnlink", "magent2", "speedup", "agent view", "MB per episode")
    print_table(header, rows)
    full_throughput = measure_turnlink_throughput(load_scenario("valley"), VALLEY_EPISODE_COUNT)
    minimal_throughput = measure_turnlink_throughput(load_valley_without_features(), VALLEY_EPISODE_COUNT)
    print(
        f"\nvalley: {full_throughput / 1e6:.1f}M with all features, {minimal_throughput / 1e6:.1f}M with none, "
        f"a ratio of {minimal_throughput / full_throughput:.1f}"
    )


if __name__ == "__main__":
    main()
