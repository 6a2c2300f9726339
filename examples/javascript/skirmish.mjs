// An example simulator: runners cross a grid to a flag, past stationary guards that shoot at them.

import { episodes } from "./turnlink.mjs";

const GRID_SIZE = 20;
const FLAG = { x: 18, y: 18 };
const FLAG_RADIUS = 2;
const MAX_TURNS = 26;
const RUNNER_COUNT = 4;
const RUNNER_TEAM = 0;
const GUARD_TEAM = 1;
const SENSOR_RANGE = 5;
const FIRE_RANGE = 2.5;
const MISS_PROBABILITY = 0.6; // per turn, for each guard within FIRE_RANGE
const GUARD_WEIGHT = 0.6; // repulsion from guards, relative to attraction to the flag

const DESCRIPTION = {
  name: "skirmish in JavaScript",
  world: ["flag_x", "flag_y"],
  agents: ["id", "team", "controlled", "x", "y", "sensor_range"],
  parameters: {
    r: { default: 1, low: 0, high: 1 },
    alpha: { default: 1, low: 0, high: 1 },
    tau: { default: 0.02, low: 0.001, high: 1, scale: "log" },
  },
  factors: { guards: { low: 0, high: 20, whole: true } },
  outcomes: ["score", "success"],
  about:
    "Four runners cross a grid to a flag, past stationary guards that shoot at them. " +
    "A policy sets the parameters with which each runner weighs its moves.",
  meanings: {
    id: "the agent's number",
    team: "0 for a runner and 1 for a guard",
    controlled: "1 for a runner and 0 for a guard",
    x: { meaning: "the agent's column", unit: "cells" },
    y: { meaning: "the agent's row", unit: "cells" },
    sensor_range: { meaning: "how far a runner sees guards", unit: "cells" },
    flag_x: { meaning: "the flag's column", unit: "cells" },
    flag_y: { meaning: "the flag's row", unit: "cells" },
    r: "the exponent of a move's relative change in distance: at 0 only its sign counts",
    alpha: "at 0 the repulsions of visible guards are summed, and at 1 they are averaged",
    tau: "the softmax temperature of the move selection: higher is more random",
    guards: "the number of guards",
    score: "the fraction of runners that reach the flag",
    success: "at least three runners reach the flag",
  },
};

/**
 * Returns a function that samples uniformly from (0, 1), because Math.random cannot be seeded.
 * It applies MurmurHash3's finalizer to a Weyl sequence with a golden-ratio increment.
 */
function createRng(seed) {
  let state = seed;
  return () => {
    state = (state + 0x9e3779b9) | 0;
    let bits = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return (((bits ^ (bits >>> 16)) >>> 0) + 0.5) / 2 ** 32;
  };
}

const computeDistance = (from, to) => Math.hypot(to.x - from.x, to.y - from.y);
const isOnGrid = ({ x, y }) => Math.min(x, y) >= 0 && Math.max(x, y) < GRID_SIZE;

/** Returns the relative change in distance to `target`, raised to the power `r` with its sign preserved. */
function computeDistanceChange(before, after, target, r) {
  const distance = computeDistance(before, target);
  const change = (computeDistance(after, target) - distance) / Math.max(distance, 1);
  return Math.sign(change) * Math.abs(change) ** r;
}

/** Returns the penalty of a move. It is lowest towards the flag and away from `visibleGuards`. */
function computePenalty(before, after, visibleGuards, r, alpha) {
  const guardChangeSum = visibleGuards.reduce((sum, guard) => sum + computeDistanceChange(before, after, guard, r), 0);
  const guardChange = guardChangeSum / Math.max(visibleGuards.length, 1) ** alpha;
  return computeDistanceChange(before, after, FLAG, r) - GUARD_WEIGHT * guardChange;
}

class Skirmish {
  arrivedCount = 0;

  constructor(seed, guardCount = 4) {
    this.rng = createRng(seed);
    this.runners = Array.from({ length: RUNNER_COUNT }, (_, i) => this.createAgent(i, RUNNER_TEAM, 0, 4));
    this.guards = Array.from({ length: guardCount }, (_, i) => this.createAgent(RUNNER_COUNT + i, GUARD_TEAM, 6, 15));
  }

  /** Returns an agent with random integer coordinates in [`low`, `high`). */
  createAgent(id, team, low, high) {
    const sampleCoordinate = () => low + Math.floor(this.rng() * (high - low));
    return { id, team, x: sampleCoordinate(), y: sampleCoordinate() };
  }

  getState() {
    const agents = [...this.runners, ...this.guards];
    const [id, team, x, y] = ["id", "team", "x", "y"].map((name) => agents.map((agent) => agent[name]));
    const controlled = agents.map((agent) => agent.team === RUNNER_TEAM);
    return { id, team, x, y, controlled, sensor_range: SENSOR_RANGE, flag_x: FLAG.x, flag_y: FLAG.y };
  }

  /** Moves each runner with its row of the parameters, and removes the runners that arrive or are hit. */
  step({ r, alpha, tau }) {
    const movedRunners = this.runners.map((runner, row) => this.moveRunner(runner, r[row], alpha[row], tau[row]));
    const remainingRunners = movedRunners.filter((runner) => computeDistance(runner, FLAG) > FLAG_RADIUS);
    this.arrivedCount += movedRunners.length - remainingRunners.length;
    this.runners = remainingRunners.filter(
      (runner) => this.rng() <= MISS_PROBABILITY ** this.findGuardsInRange(runner, FIRE_RANGE).length,
    );
  }

  findGuardsInRange(runner, range) {
    return this.guards.filter((guard) => computeDistance(runner, guard) <= range);
  }

  /**
   * Samples a move with probability proportional to exp(-penalty / tau), using the Gumbel-max trick.
   * Returns a copy of `runner` at its new position.
   */
  moveRunner(runner, r, alpha, tau) {
    const visibleGuards = this.findGuardsInRange(runner, SENSOR_RANGE);
    let bestCandidate = runner;
    let minPenalty = Infinity;
    for (const dy of [-1, 0, 1]) {
      for (const dx of [-1, 0, 1]) {
        const candidate = { ...runner, x: runner.x + dx, y: runner.y + dy };
        const noise = tau * Math.log(-Math.log(this.rng()));
        const penalty = computePenalty(runner, candidate, visibleGuards, r, alpha) + noise;
        if (penalty < minPenalty && isOnGrid(candidate)) {
          minPenalty = penalty;
          bestCandidate = candidate;
        }
      }
    }
    return bestCandidate;
  }
}

for await (const episode of episodes(DESCRIPTION)) {
  const model = new Skirmish(episode.seed, episode.factors.guards);
  for (let turn = 0; turn < MAX_TURNS && model.runners.length > 0; turn++) {
    model.step(await episode.decide(model.getState()));
  }
  episode.finish({ score: model.arrivedCount / RUNNER_COUNT, success: model.arrivedCount >= 3 }, model.getState());
}
