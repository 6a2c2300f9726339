"""Couples the skirmish simulator using only pyzmq and msgpack or, with `--pipe`, only the standard library."""

import json
import os
import sys

from skirmish import ABOUT, FLAG, MEANINGS, Skirmish

USE_PIPE = "--pipe" in sys.argv
AGENT_COLUMNS = ["id", "team", "x", "y", "sensor_range"]
DESCRIPTION = {
    "name": "skirmish",
    "agents": [*AGENT_COLUMNS, "controlled"],
    "world": ["flag_x", "flag_y"],
    "parameters": {
        "r": {"default": 1, "low": 0, "high": 1},
        "alpha": {"default": 1, "low": 0, "high": 1},
        "tau": {"default": 0.02, "low": 0.001, "high": 1, "scale": "log"},
    },
    "factors": {"guards": {"low": 0, "high": 20, "whole": True}},
    "outcomes": ["score", "success"],
    "about": ABOUT,
    "meanings": MEANINGS,
}

if not USE_PIPE:
    import msgpack
    import zmq

    socket = zmq.Context().socket(zmq.REQ)
    socket.linger = 0  # do not block at exit on unsent messages
    socket.rcvtimeo = 600_000  # in ms; raise an error if the learner stops responding
    socket.connect(os.environ["TURNLINK_ENDPOINT"])


def send_request(message):
    """Send `message` and return the reply. Exit if the reply's type is `stop` or `error`."""
    if USE_PIPE:
        print(json.dumps(message), flush=True)
        reply = json.loads(input())
    else:
        socket.send(msgpack.packb(message))
        reply = msgpack.unpackb(socket.recv())
    if reply["type"] != "orders":
        sys.exit(0 if reply["type"] == "stop" else reply["message"])
    return reply


token = os.environ.get("TURNLINK_TOKEN")
reply = send_request({"type": "hello", "version": 1, "token": token, "description": DESCRIPTION})
while True:
    start = reply["start"]
    model = Skirmish(start["seed"][0], **{name: column[0] for name, column in start["factors"].items()})
    while not model.over:
        agents = model.runners + model.guards
        state = {name: [getattr(agent, name) for agent in agents] for name in AGENT_COLUMNS}
        state["controlled"] = [agent.team == 0 for agent in agents]
        world = {"flag_x": [FLAG[0]], "flag_y": [FLAG[1]]}
        running = {"episode": start["episode"], "agent_count": [len(agents)], "world": world, "agents": state}
        for name, values in send_request({"type": "turn", "running": running})["parameters"].items():
            for runner, value in zip(model.runners, values):  # noqa: B905, `strict` needs Python 3.10
                setattr(runner, name, value)
        model.step()
    outcomes = {"score": [model.arrived / 4], "success": [model.arrived >= 3]}
    reply = send_request({"type": "turn", "ended": {"episode": start["episode"], "outcomes": outcomes}})
