/* An example simulator: runners cross a grid to a flag, past stationary guards that shoot at them.
 * Build: cc -O2 skirmish.c -o skirmish -lzmq -lmsgpackc -lm */
#include <math.h>

#include "turnlink.h"

enum { GRID_SIZE = 20, FLAG_X = 18, FLAG_Y = 18, MAX_TURNS = 26, RUNNER_COUNT = 4, MAX_GUARDS = 20 };
enum { MAX_AGENTS = RUNNER_COUNT + MAX_GUARDS };

/* Indices of the agent columns and of the parameters, in the order of `description`. */
enum { ID, TEAM, CONTROLLED, X, Y, SENSOR_RANGE, COLUMN_COUNT };
enum { R, ALPHA, TAU, PARAMETER_COUNT };

static const double FLAG_RADIUS = 2, FIRE_RANGE = 2.5;
static const double MISS_PROBABILITY = 0.6; /* per turn, for each guard within FIRE_RANGE */
static const double GUARD_WEIGHT = 0.6;     /* repulsion from guards, relative to attraction to the flag */

static const turnlink_description description = {
    .name = "skirmish in C",
    .world = (const char *const[]){"flag_x", "flag_y", NULL},
    .agents = (const char *const[]){"id", "team", "controlled", "x", "y", "sensor_range", NULL},
    .outcomes = (const char *const[]){"score", "success", NULL},
    .parameters = (const turnlink_parameter[]){
        {.name = "r", .default_value = 1, .low = 0, .high = 1},
        {.name = "alpha", .default_value = 1, .low = 0, .high = 1},
        {.name = "tau", .default_value = 0.02, .low = 0.001, .high = 1, .logarithmic = 1},
        {0},
    },
    .factors = (const turnlink_factor[]){{.name = "guards", .low = 0, .high = MAX_GUARDS, .whole = 1}, {0}},
    .about = "Four runners cross a grid to a flag, past stationary guards that shoot at them. "
             "A policy sets the parameters with which each runner weighs its moves.",
    .meanings = (const turnlink_meaning[]){
        {.name = "id", .meaning = "the agent's number"},
        {.name = "team", .meaning = "0 for a runner and 1 for a guard"},
        {.name = "controlled", .meaning = "1 for a runner and 0 for a guard"},
        {.name = "x", .meaning = "the agent's column", .unit = "cells"},
        {.name = "y", .meaning = "the agent's row", .unit = "cells"},
        {.name = "sensor_range", .meaning = "how far a runner sees guards", .unit = "cells"},
        {.name = "flag_x", .meaning = "the flag's column", .unit = "cells"},
        {.name = "flag_y", .meaning = "the flag's row", .unit = "cells"},
        {.name = "r", .meaning = "the exponent of a move's relative change in distance: at 0 only its sign counts"},
        {.name = "alpha", .meaning = "at 0 the repulsions of visible guards are summed, and at 1 they are averaged"},
        {.name = "tau", .meaning = "the softmax temperature of the move selection: higher is more random"},
        {.name = "guards", .meaning = "the number of guards"},
        {.name = "score", .meaning = "the fraction of runners that reach the flag"},
        {.name = "success", .meaning = "at least three runners reach the flag"},
        {0},
    },
};

/* The first `guard_count` rows are guards, and the remaining rows are runners. */
static double agents[MAX_AGENTS][COLUMN_COUNT], parameters[MAX_AGENTS][PARAMETER_COUNT];
static int guard_count;
static uint64_t rng_state;

/* Returns a uniform sample from [0, 1), using a 64-bit linear congruential generator. */
static double sample_uniform(void) {
    rng_state = rng_state * 6364136223846793005u + 1442695040888963407u;
    return (double)(rng_state >> 11) / 0x1p53;
}

static double compute_distance(const double *agent, double x, double y) {
    return hypot(x - agent[X], y - agent[Y]);
}

/* Returns the relative change in distance to the target if `runner` moves by (dx, dy), raised to the power `r` with
 * its sign preserved. */
static double compute_distance_change(const double *runner, int dx, int dy, double target_x, double target_y,
                                      double r) {
    double distance = compute_distance(runner, target_x, target_y);
    double change = (hypot(target_x - runner[X] - dx, target_y - runner[Y] - dy) - distance) / fmax(distance, 1);
    return change == 0 ? 0 : copysign(pow(fabs(change), r), change);
}

/* Returns the penalty of moving by (dx, dy). It is lowest towards the flag and away from visible guards. */
static double compute_penalty(const double *runner, int dx, int dy, double r, double alpha) {
    double guard_change_sum = 0;
    int visible_count = 0;
    for (int i = 0; i < guard_count; i++) {
        if (compute_distance(runner, agents[i][X], agents[i][Y]) > runner[SENSOR_RANGE]) continue;
        visible_count++;
        guard_change_sum += compute_distance_change(runner, dx, dy, agents[i][X], agents[i][Y], r);
    }
    double flag_change = compute_distance_change(runner, dx, dy, FLAG_X, FLAG_Y, r);
    return flag_change - GUARD_WEIGHT * guard_change_sum / pow(fmax(visible_count, 1), alpha);
}

/* Samples a move with probability proportional to exp(-penalty / tau), using the Gumbel-max trick, and applies it. */
static void move_runner(double *runner, const double *runner_parameters) {
    double min_penalty = INFINITY, best_x = runner[X], best_y = runner[Y];
    for (int dy = -1; dy <= 1; dy++) {
        for (int dx = -1; dx <= 1; dx++) {
            double x = runner[X] + dx, y = runner[Y] + dy;
            double penalty = compute_penalty(runner, dx, dy, runner_parameters[R], runner_parameters[ALPHA]);
            penalty += runner_parameters[TAU] * log(-log(sample_uniform()));
            if (penalty < min_penalty && x >= 0 && x < GRID_SIZE && y >= 0 && y < GRID_SIZE) {
                min_penalty = penalty;
                best_x = x;
                best_y = y;
            }
        }
    }
    runner[X] = best_x;
    runner[Y] = best_y;
}

static int count_guards_in_fire_range(const double *runner) {
    int count = 0;
    for (int i = 0; i < guard_count; i++) count += compute_distance(runner, agents[i][X], agents[i][Y]) <= FIRE_RANGE;
    return count;
}

/* Fills row `index` of `agents`. Runners start in a corner of the grid, and guards in its centre. */
static void spawn_agent(int index) {
    int is_guard = index < guard_count;
    int min_coordinate = is_guard ? 6 : 0, area_size = is_guard ? 9 : 4;
    double *agent = agents[index];
    agent[ID] = index;
    agent[TEAM] = is_guard;
    agent[CONTROLLED] = !is_guard;
    agent[X] = min_coordinate + floor(sample_uniform() * area_size);
    agent[Y] = min_coordinate + floor(sample_uniform() * area_size);
    agent[SENSOR_RANGE] = 5;
}

static void run_episode(turnlink *client) {
    rng_state = (uint64_t)client->seed * 0x9E3779B97F4A7C15u;
    guard_count = (int)turnlink_factor_or(client, "guards", 4);
    int agent_count = guard_count + RUNNER_COUNT, arrived_count = 0;
    for (int i = 0; i < agent_count; i++) spawn_agent(i);

    const double world[] = {FLAG_X, FLAG_Y};
    for (int turn = 0; turn < MAX_TURNS && agent_count > guard_count; turn++) {
        if (turnlink_decide(client, world, (size_t)agent_count, agents[0], parameters[0]) < 0) return;
        /* Iterate backwards, because the last row replaces a removed runner. */
        for (int i = agent_count - 1; i >= guard_count; i--) {
            move_runner(agents[i], parameters[i]);
            int has_arrived = compute_distance(agents[i], FLAG_X, FLAG_Y) <= FLAG_RADIUS;
            arrived_count += has_arrived;
            if (has_arrived || sample_uniform() > pow(MISS_PROBABILITY, count_guards_in_fire_range(agents[i])))
                memmove(agents[i], agents[--agent_count], sizeof agents[i]);
        }
    }
    const double outcomes[] = {(double)arrived_count / RUNNER_COUNT, arrived_count >= 3};
    turnlink_finish(client, outcomes);
}

int main(void) {
    turnlink client;
    turnlink_open(&client, &description);
    while (turnlink_next(&client) > 0) run_episode(&client);
    turnlink_close(&client);
    if (client.error[0]) fprintf(stderr, "%s\n", client.error);
    return client.error[0] != 0;
}
