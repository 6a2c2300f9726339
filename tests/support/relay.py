"""A relay on a thread of the test process."""

import threading
from contextlib import contextmanager

from turnlink.bridge.server.relay import Relay
from turnlink.bridge.server.relayed_server import RelayedServer


class StaticLauncher:
    """A launcher for `launch_config`, whose sources change when a test sets `has_changed`."""

    def __init__(self, launch_config):
        self._launch_config = launch_config
        self.has_changed = False

    @contextmanager
    def open_session(self, worker_count):
        self.has_changed = False
        yield self._launch_config

    def poll_source_changes(self):
        return self.has_changed


@contextmanager
def open_relay(**options):
    relay = Relay(**options)
    stop_event = threading.Event()

    def run_relay():
        while not stop_event.is_set():
            relay.forward_messages()
        relay.close()

    thread = threading.Thread(target=run_relay)
    thread.start()
    try:
        yield relay
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def open_relayed_server():
    with open_relay() as relay, RelayedServer(relay.address, deadline=60) as server:
        yield server
