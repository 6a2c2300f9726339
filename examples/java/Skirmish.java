import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;

/** An example simulator: runners cross a grid to a flag, past stationary guards that shoot at them. */
public final class Skirmish {
    static final int GRID_SIZE = 20, FLAG_X = 18, FLAG_Y = 18, MAX_TURNS = 26, RUNNER_COUNT = 4;
    static final int RUNNER_TEAM = 0, GUARD_TEAM = 1;
    static final double SENSOR_RANGE = 5, FIRE_RANGE = 2.5, FLAG_RADIUS = 2;
    static final double MISS_PROBABILITY = 0.6; // per turn, for each guard within FIRE_RANGE
    static final double GUARD_WEIGHT = 0.6; // repulsion from guards, relative to attraction to the flag

    static final List<String> AGENT_COLUMNS = List.of("id", "team", "controlled", "x", "y", "sensor_range");
    static final Map<String, ?> MEANINGS = Map.ofEntries(
            Map.entry("id", "the agent's number"),
            Map.entry("team", "0 for a runner and 1 for a guard"),
            Map.entry("controlled", "1 for a runner and 0 for a guard"),
            Map.entry("x", Map.of("meaning", "the agent's column", "unit", "cells")),
            Map.entry("y", Map.of("meaning", "the agent's row", "unit", "cells")),
            Map.entry("sensor_range", Map.of("meaning", "how far a runner sees guards", "unit", "cells")),
            Map.entry("flag_x", Map.of("meaning", "the flag's column", "unit", "cells")),
            Map.entry("flag_y", Map.of("meaning", "the flag's row", "unit", "cells")),
            Map.entry("r", "the exponent of a move's relative change in distance: at 0 only its sign counts"),
            Map.entry("alpha", "at 0 the repulsions of visible guards are summed, and at 1 they are averaged"),
            Map.entry("tau", "the softmax temperature of the move selection: higher is more random"),
            Map.entry("guards", "the number of guards"),
            Map.entry("score", "the fraction of runners that reach the flag"),
            Map.entry("success", "at least three runners reach the flag"));
    static final Map<String, ?> DESCRIPTION = Map.of(
            "name", "skirmish in Java",
            "world", List.of("flag_x", "flag_y"),
            "agents", AGENT_COLUMNS,
            "parameters", Map.of(
                    "r", Map.of("default", 1, "low", 0, "high", 1),
                    "alpha", Map.of("default", 1, "low", 0, "high", 1),
                    "tau", Map.of("default", 0.02, "low", 0.001, "high", 1, "scale", "log")),
            "factors", Map.of("guards", Map.of("low", 0, "high", 20, "whole", true)),
            "outcomes", List.of("score", "success"),
            "about", "Four runners cross a grid to a flag, past stationary guards that shoot at them. "
                    + "A policy sets the parameters with which each runner weighs its moves.",
            "meanings", MEANINGS);

    record Agent(int id, int team, int x, int y) {
        double distanceTo(int targetX, int targetY) {
            return Math.hypot(targetX - x, targetY - y);
        }

        boolean isOnGrid() {
            return Math.min(x, y) >= 0 && Math.max(x, y) < GRID_SIZE;
        }

        /** Returns the agent's values in the order of {@code AGENT_COLUMNS}. */
        double[] toRow() {
            return new double[] {id, team, team == RUNNER_TEAM ? 1 : 0, x, y, SENSOR_RANGE};
        }
    }

    final SplittableRandom rng;
    final List<Agent> guards = new ArrayList<>();
    List<Agent> runners = new ArrayList<>();
    int arrivedCount;

    Skirmish(int seed, int guardCount) {
        rng = new SplittableRandom(seed);
        for (int i = 0; i < RUNNER_COUNT; i++) {
            runners.add(new Agent(i, RUNNER_TEAM, rng.nextInt(4), rng.nextInt(4)));
        }
        for (int i = 0; i < guardCount; i++) {
            guards.add(new Agent(RUNNER_COUNT + i, GUARD_TEAM, rng.nextInt(6, 15), rng.nextInt(6, 15)));
        }
    }

    Map<String, double[]> getAgentColumns() {
        List<Agent> agents = new ArrayList<>(runners);
        agents.addAll(guards);
        Map<String, double[]> columns = new HashMap<>();
        for (String name : AGENT_COLUMNS) {
            int columnIndex = AGENT_COLUMNS.indexOf(name);
            columns.put(name, agents.stream().mapToDouble(agent -> agent.toRow()[columnIndex]).toArray());
        }
        return columns;
    }

    /** Moves each runner with its row of {@code parameters}, and removes the runners that arrive or are hit. */
    void step(Map<String, double[]> parameters) {
        List<Agent> remainingRunners = new ArrayList<>();
        for (int i = 0; i < runners.size(); i++) {
            Agent runner = moveRunner(
                    runners.get(i), parameters.get("r")[i], parameters.get("alpha")[i], parameters.get("tau")[i]);
            if (runner.distanceTo(FLAG_X, FLAG_Y) <= FLAG_RADIUS) {
                arrivedCount++;
            } else if (rng.nextDouble() <= Math.pow(MISS_PROBABILITY, findGuardsInRange(runner, FIRE_RANGE).size())) {
                remainingRunners.add(runner);
            }
        }
        runners = remainingRunners;
    }

    List<Agent> findGuardsInRange(Agent runner, double range) {
        return guards.stream().filter(guard -> runner.distanceTo(guard.x, guard.y) <= range).toList();
    }

    /** Returns the relative change in distance to the target, raised to the power {@code r} with its sign preserved. */
    static double computeDistanceChange(Agent before, Agent after, int targetX, int targetY, double r) {
        double distance = before.distanceTo(targetX, targetY);
        double change = (after.distanceTo(targetX, targetY) - distance) / Math.max(distance, 1);
        return change == 0 ? 0 : Math.copySign(Math.pow(Math.abs(change), r), change);
    }

    /** Returns the penalty of a move. It is lowest towards the flag and away from {@code visibleGuards}. */
    static double computePenalty(Agent before, Agent after, List<Agent> visibleGuards, double r, double alpha) {
        double guardChangeSum = visibleGuards.stream()
                .mapToDouble(guard -> computeDistanceChange(before, after, guard.x, guard.y, r))
                .sum();
        double flagChange = computeDistanceChange(before, after, FLAG_X, FLAG_Y, r);
        return flagChange - GUARD_WEIGHT * guardChangeSum / Math.pow(Math.max(visibleGuards.size(), 1), alpha);
    }

    /**
     * Samples a move with probability proportional to exp(-penalty / tau), using the Gumbel-max trick.
     *
     * @return a copy of {@code runner} at its new position
     */
    Agent moveRunner(Agent runner, double r, double alpha, double tau) {
        List<Agent> visibleGuards = findGuardsInRange(runner, SENSOR_RANGE);
        Agent bestCandidate = runner;
        double minPenalty = Double.POSITIVE_INFINITY;
        for (int dy = -1; dy <= 1; dy++) {
            for (int dx = -1; dx <= 1; dx++) {
                Agent candidate = new Agent(runner.id, runner.team, runner.x + dx, runner.y + dy);
                double noise = tau * Math.log(-Math.log(rng.nextDouble()));
                double penalty = computePenalty(runner, candidate, visibleGuards, r, alpha) + noise;
                if (penalty < minPenalty && candidate.isOnGrid()) {
                    minPenalty = penalty;
                    bestCandidate = candidate;
                }
            }
        }
        return bestCandidate;
    }

    public static void main(String[] args) throws IOException {
        try (Turnlink client = new Turnlink(DESCRIPTION)) {
            while (client.next()) {
                Skirmish model = new Skirmish(client.seed(), (int) client.factor("guards", 4));
                for (int turn = 0; turn < MAX_TURNS && !model.runners.isEmpty(); turn++) {
                    model.step(client.decide(Map.of("flag_x", FLAG_X, "flag_y", FLAG_Y), model.getAgentColumns()));
                }
                client.finish(Map.of(
                        "score", (double) model.arrivedCount / RUNNER_COUNT,
                        "success", model.arrivedCount >= 3 ? 1 : 0));
            }
        }
    }
}
