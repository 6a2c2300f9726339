"""Fuzzes the decoder, which may raise only ProtocolError. Usage: `python -m tests.bridge.fuzz_codec SECONDS`."""

import contextlib
import random
import sys
import time

import msgpack

from tests.support.codec_messages import HELLO, TURN, decode_and_validate, iter_field_paths, replace_field
from turnlink.bridge import ProtocolError

EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    2**64 - 1,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    b"",
    bytes(4),
    b"\xff" * 8,
    [],
    [[]],
    [1, 2, 3],
    {},
    {b"k": 1},
    {"": {}},
]


def generate_corrupt_message(rng):
    message = rng.choice([HELLO, TURN])
    for _ in range(rng.randrange(4)):
        message = replace_field(
            message,
            rng.choice(list(iter_field_paths(message))),
            rng.choice([*EDGE_CASE_VALUES, rng.randbytes(rng.randrange(40))]),
        )
    data = bytearray(msgpack.packb(message))
    for _ in range(rng.choice([0, 0, 1, 5])):
        offset = rng.randrange(len(data) + 1)
        data[offset : offset + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


if __name__ == "__main__":
    rng = random.Random(1)
    end_time = time.monotonic() + float(sys.argv[1])
    message_count = 0
    while time.monotonic() < end_time:
        with contextlib.suppress(ProtocolError):
            decode_and_validate(generate_corrupt_message(rng))
        message_count += 1
    print(f"{message_count:,} messages, no other error")
