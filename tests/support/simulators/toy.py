"""A simulator on plain pyzmq. Its command-line arguments, NAME or NAME=VALUE, inject faults.

An episode has four turns. On each, three agents should set the parameter `push` to their `signal`.
"""

import os
import random
import struct
import sys
import time
from pathlib import Path

import msgpack
import zmq

faults = {argument.partition("=")[0]: argument.partition("=")[2] for argument in sys.argv[1:]}
description = {
    "name": "toy",
    "agents": ["id", "signal"],
    "parameters": {"push": {"default": 0, "low": 0, "high": 1}},
    "factors": {} if "unseeded" in faults else {"level": {"low": 0, "high": 1}},
    "outcomes": ["error"] if "errors" in faults else ["score", "success"],
    "seeded": "unseeded" not in faults,
}
if "misspelled-key" in faults:
    description["parameters"]["push"]["scal"] = "log"
socket = zmq.Context().socket(zmq.REQ)
socket.linger, socket.rcvtimeo = 0, 200_000
socket.connect(os.environ["TURNLINK_ENDPOINT"])


def send_request(message):
    socket.send(message if isinstance(message, bytes) else msgpack.packb(message))
    reply = msgpack.unpackb(socket.recv())
    if reply["type"] != "orders":
        time.sleep(100 * ("ignores-stop" in faults))
        sys.exit(reply.get("message"))
    return reply


def corrupt_column(values):
    corrupted_columns = {
        "short": values[:-1],
        "text": list(map(str, values)),
        "float64": struct.pack("<3d", *values),
        "big-endian": struct.pack(">3f", *(round(4 * value) + 1 for value in values)),
        "huge": bytes(17 << 20) if "huge" in faults else None,
    }
    return next((corrupted_columns[name] for name in faults if name in corrupted_columns), values)


def is_transient_crash_due(seed, turn):
    """Crash once in every fifth episode, and once more in every tenth. A directory records each crash."""
    is_crash_turn = (seed % 5 == 0 and turn == 1 + seed % 4) or (seed % 10 == 0 and turn == 4 - seed % 4)
    if "transient-crashes" not in faults or not is_crash_turn:
        return False
    marker = Path(faults["transient-crashes"], f"{seed}-{turn}")
    return not (marker.exists() or marker.mkdir())


def run_episode(start):
    seed = start["seed"][0]
    if {"unseeded", "ignores-seed"} & faults.keys():
        seed = None
    elif "one-seed" in faults:
        seed = 0
    if "fails-at-max-level" in faults and start["factors"].get("level") == [1]:
        sys.exit("injected failure at level 1")
    time.sleep(1000 * (faults.get("hangs") == str(start["seed"][0])))
    rng = random.Random(seed)
    error = 0
    turn = 0
    while (turn := turn + 1) <= 4 or "endless" in faults:
        signal = [rng.random() for _ in range(3)]
        agents = {
            "id": [0, 0, 1] if "same-ids" in faults else [float("nan") if "nan" in faults else 0, 1, 2],
            "signal": corrupt_column(signal) if faults else signal,
        }
        episode_ids = [99] if "unknown-episode" in faults else start["episode"]
        message = {"type": "turn", "running": {"episode": episode_ids, "agent_count": [3], "agents": agents}}
        reply = send_request(b"\xc1" if "invalid-msgpack" in faults else message)
        push = [0] * 3 if "ignores-parameters" in faults else reply["parameters"]["push"]
        error += sum(abs(actual - target) for actual, target in zip(push, signal, strict=True)) / 12
        if "crash" in faults or is_transient_crash_due(start["seed"][0], turn):
            print("injected crash", flush=True)
            os._exit(3)
        time.sleep(float(faults.get("slow", 0)))
    if "log" in faults:
        with Path(faults["log"]).open("a") as log:
            print(start["seed"][0], *(values[0] for values in start["factors"].values()), file=log)
    outcomes = {"error": [error], "score": [-error], "success": [error < 0.2]}
    return {} if "no-outcomes" in faults else outcomes


hello = {
    "type": "hello",
    "version": int(faults.get("version", 1)),
    "description": description,
    "unknown_key": "ignored",
}
reply = send_request(hello if "no-token" in faults else hello | {"token": os.environ.get("TURNLINK_TOKEN")})
while True:
    ended = {"type": "turn", "ended": {"episode": reply["start"]["episode"], "outcomes": run_episode(reply["start"])}}
    if "once" in faults:
        socket.send(msgpack.packb(ended))
        socket.close(linger=5000)
        socket.context.term()
        break
    reply = send_request(ended)
