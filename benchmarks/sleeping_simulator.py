"""A JSON Lines simulator that sleeps instead of computing, and appends its starts and episodes to $EVENT_LOG.

START_SECONDS and EPISODE_SECONDS are its durations. If UNEQUAL is 1, a tenth of the episodes take ten times as long.
It imports only the standard library, so that a launch costs little CPU.
"""

import json
import os
import random
import sys
import time

TURN_COUNT = 4
DESCRIPTION = {
    "agents": ["target", "reward"],
    "parameters": {"guess": {"default": 0.5, "low": 0, "high": 1}},
    "outcomes": ["score"],
    "reward": "reward",
}


def log_event(kind, start_time):
    with open(os.environ["EVENT_LOG"], "a") as log:  # noqa: PTH123
        log.write(f"{kind} {os.getpid()} {start_time} {time.time()}\n")


def exchange_messages(request):
    print(json.dumps(request), flush=True)
    reply = json.loads(sys.stdin.readline() or '{"type": "stop"}')
    if reply["type"] != "orders":
        sys.exit()
    return reply


def run_episode(episode_ids, seed):
    rng = random.Random(seed)
    seconds = float(os.environ["EPISODE_SECONDS"]) * (10 if rng.random() < 0.1 and os.environ["UNEQUAL"] == "1" else 1)
    score = reward = 0
    for _ in range(TURN_COUNT):
        agents = {"target": [target := rng.random()], "reward": [reward]}
        reply = exchange_messages(
            {"type": "turn", "running": {"episode": episode_ids, "agent_count": [1], "agents": agents}}
        )
        reward = -abs(reply["parameters"]["guess"][0] - target)
        score += reward
        time.sleep(seconds / TURN_COUNT)
    return score


def main():
    log_event("start", time.time())
    time.sleep(float(os.environ["START_SECONDS"]))
    request = {"type": "hello", "version": 1, "description": DESCRIPTION}
    while True:
        start = exchange_messages(request).get("start")
        request = {"type": "turn"}
        if start:
            start_time = time.time()
            outcomes = {"score": [run_episode(start["episode"], start["seed"][0])]}
            request["ended"] = {"episode": start["episode"], "outcomes": outcomes}
            log_event("episode", start_time)


if __name__ == "__main__":
    main()
