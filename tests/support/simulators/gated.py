"""A JSON-lines simulator of four turns that logs its starts and episodes in EVENT_DIRECTORY.

After UNGATED_EPISODE_COUNT episodes, each blocks while that directory has a file `gate`. SIGNAL_OFFSET changes its
episodes, and each episode overwrites STATE_FILE. All events are also appended to HISTORY_FILE.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

EVENT_DIRECTORY = Path(f"{Path.cwd()}-events")  # computed, so that turnlink does not take it for a source
DESCRIPTION = {
    "agents": ["signal", "gain"],
    "parameters": {"push": {"default": 0.5, "low": 0, "high": 1}},
    "outcomes": ["score"],
    "reward": "gain",
}


def log_event(name):
    for path in (EVENT_DIRECTORY / f"{name}.log", Path(os.environ.get("HISTORY_FILE", os.devnull))):
        with path.open("a") as log_file:
            log_file.write(f"{os.getpid()} {os.getppid()} {os.environ['TURNLINK_WORKER_INDEX']}\n")


def send_request(message):
    print(json.dumps(message), flush=True)
    reply = json.loads(sys.stdin.readline() or '{"type": "stop"}')
    if reply["type"] != "orders":
        sys.exit(0)
    return reply


log_event("starts")
reply = send_request({"type": "hello", "version": 1, "description": DESCRIPTION})
episode_count = 0
gate_path = EVENT_DIRECTORY / "gate"
while True:
    while not reply.get("start"):
        reply = send_request({"type": "turn"})
    episodes, rng = reply["start"]["episode"], random.Random(reply["start"]["seed"][0])
    score = gain = 0
    for _ in range(4):
        signal = rng.random() + float(os.environ.get("SIGNAL_OFFSET", 0))
        state = {"episode": episodes, "agent_count": [1], "agents": {"signal": [signal], "gain": [gain]}}
        gain = -abs(send_request({"type": "turn", "running": state})["parameters"]["push"][0] - signal)
        score += gain
    episode_count += 1
    if episode_count > int(os.environ.get("UNGATED_EPISODE_COUNT", sys.maxsize)) and gate_path.exists():
        log_event("blocked")
        while gate_path.exists():
            time.sleep(0.05)
    if state_file := os.environ.get("STATE_FILE"):
        Path(state_file).write_text(f"{score:20.10f}")
    log_event("episodes")
    reply = send_request({"type": "turn", "ended": {"episode": episodes, "outcomes": {"score": [score]}}})
