"""Property tests of the server's state machine, with simulated peers, message delays, faults and time.

The peers behave like plain REQ sockets without a timeout, so a peer that gets no reply blocks forever.
"""

import io
import random
from types import SimpleNamespace
from unittest.mock import patch

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer
from turnlink.bridge.server.episode_queue import EpisodeQueue

pytestmark = pytest.mark.faulty

DEADLINE_SECONDS = 30
TOLERANCE_SECONDS = 15
EPISODE_COUNT = 14
DESCRIPTION = {"agents": ["x"], "parameters": {"p": {"default": 0, "low": 0, "high": 1}}, "outcomes": ["score"]}
FAULTS = ("crash", "kill", "invalid message", "disconnect", "spurious disconnect", "exit", "suspend")
EXIT_STATUSES = {"crash": 3, "kill": -9, "exit": 0}


class FakePeer:
    """A `ManagedProcess` with one connection. Its episodes last one to three turns, and their score is their seed."""

    stdin = stderr = None

    def __init__(self, network, token=None):
        self.network = network
        self.process = self
        self.stdout = io.BytesIO()
        self.pid = len(network.peers) + 1
        self.routing_id = b"%d" % self.pid
        self.exit_status = None
        self.is_hung = False
        self.is_awaiting_reply = False
        self.is_connected = True
        self.episodes = {}  # episode id: (seed, remaining turns)
        capacity = network.rng.choice([1, 1, 4])
        self.next_message = {
            "type": "hello",
            "version": 1,
            "description": DESCRIPTION,
            "token": token,
            "capacity": capacity,
        }
        network.peers.append(self)

    @property
    def is_active(self):
        return self.exit_status is None and self.is_connected and not self.is_hung

    def send_request(self):
        self.is_awaiting_reply = True
        data = msgpack.packb(self.next_message)
        self.network.schedule_event(self.routing_id, lambda: self.network.inbox.append((self.routing_id, data)))

    def handle_reply(self, data):
        if not self.is_awaiting_reply or self.exit_status is not None or not self.is_connected:
            return  # a REQ socket discards unsolicited replies
        self.is_awaiting_reply = False
        reply = msgpack.unpackb(data)
        if reply["type"] != "orders":
            self.exit_process(int(reply["type"] == "error"))
            return
        ended_seeds = {episode: seed for episode, (seed, turns) in self.episodes.items() if turns == 1}
        self.episodes = {episode: (seed, turns - 1) for episode, (seed, turns) in self.episodes.items() if turns > 1}
        start = reply.get("start", {"episode": [], "seed": []})
        for episode, seed in zip(start["episode"], start["seed"], strict=True):
            self.episodes[episode] = seed, seed % 3 + 1
        count = len(self.episodes)
        self.next_message = {
            "type": "turn",
            "running": {"episode": list(self.episodes), "agent_count": [1] * count, "agents": {"x": [0] * count}},
            "ended": {"episode": list(ended_seeds), "outcomes": {"score": list(ended_seeds.values())}},
        }
        if self.network.hanging_seed in (seed for seed, _ in self.episodes.values()):
            self.is_hung = True

    def disconnect(self):
        self.is_connected = False
        self.network.schedule_event(self.routing_id, lambda: self.network.closed_ids.append(self.routing_id))

    def exit_process(self, exit_status):
        if self.exit_status is None:
            self.exit_status = exit_status
            self.disconnect()
            if not self.network.is_launched and not self.network.is_finished:
                FakePeer(self.network)  # the user starts a replacement

    def poll(self):
        return self.exit_status

    def wait_for_exit(self, timeout_seconds):
        return self.exit_status

    def terminate_tree(self, grace_seconds=0):
        self.exit_process(-15)


class FakeNetwork:
    """A `Transport` that also simulates the clock, and delivers the events of its peers in random order."""

    endpoint = "tcp://127.0.0.1:1"

    def __init__(self, seed, is_launched, faults, hanging_seed=None):
        self.rng = random.Random(seed)
        self.is_launched = is_launched
        self.faults = list(faults)
        self.hanging_seed = hanging_seed
        self.peers = []
        self.inbox = []
        self.closed_ids = []
        self.events_by_route = {}
        self.now = 0.0
        self.suspended_seconds = 0.0
        self.run_seconds = None
        self.is_finished = False

    def schedule_event(self, route, event):
        """Queue `event`. Only events on the same `route` keep their order."""
        self.events_by_route.setdefault(route, []).append(event)

    def advance_time(self):
        """Inject a fault, let a peer send, or deliver an event, and then advance the clock."""
        routes = [route for route, events in self.events_by_route.items() if events]
        active_peers = [peer for peer in self.peers if peer.is_active]
        if self.faults and active_peers and not self.is_finished and self.rng.random() < 0.1:
            self.inject_fault(self.faults.pop(), self.rng.choice(active_peers))
        elif candidates := routes + [peer for peer in active_peers if not peer.is_awaiting_reply]:
            selected = self.rng.choice(candidates)
            if isinstance(selected, FakePeer):
                selected.send_request()
            else:
                self.events_by_route[selected].pop(0)()
        self.now += self.rng.choice([0.001, 0.001, 0.03]) if routes else 0.1

    def inject_fault(self, fault, peer):
        is_accepted = peer.next_message["type"] != "hello"
        if fault in EXIT_STATUSES:
            peer.exit_process(EXIT_STATUSES[fault])
        elif fault == "invalid message" and is_accepted:
            peer.next_message = {"type": "turn", "running": 7}
        elif fault == "disconnect" and peer.episodes:
            peer.disconnect()
            if not self.is_launched:
                FakePeer(self)
        elif fault == "spurious disconnect" and is_accepted:
            self.closed_ids.append(peer.routing_id)
        elif fault == "hang" and is_accepted:
            peer.is_hung = True
        elif fault == "suspend":
            self.now += 10 * DEADLINE_SECONDS
            self.suspended_seconds += 10 * DEADLINE_SECONDS

    def receive_message(self, blocking=True):
        self.advance_time()
        assert self.now - self.suspended_seconds < 20 * DEADLINE_SECONDS, "deadlock"
        return self.inbox.pop(0) if self.inbox else None

    def has_unread_messages(self):
        return bool(self.inbox)

    def send_message(self, peer_id, data):
        self.schedule_event((peer_id, "reply"), lambda: self.peers[int(peer_id) - 1].handle_reply(data))

    def pop_disconnected_peers(self):
        unread_senders = {sender for sender, _ in self.inbox}
        disconnected_ids = [routing_id for routing_id in self.closed_ids if routing_id not in unread_senders]
        self.closed_ids = [routing_id for routing_id in self.closed_ids if routing_id in unread_senders]
        return disconnected_ids

    def close(self):
        pass

    def run_episodes(self, worker_count):
        """Run a server, assert that every episode ends once and every peer stops, and return the queue."""
        handler = SimpleNamespace(
            parameter_names=("p",),
            decide_every=1,
            needs_last_state=False,
            begin_episodes=lambda episodes: None,
            compute_parameters=lambda state: state.agents,
            end_episodes=lambda episodes, state: None,
        )
        ended_episodes = []
        queue = EpisodeQueue(np.arange(EPISODE_COUNT, dtype=np.int32), {}, handler, 1, ended_episodes.extend)
        clock = SimpleNamespace(monotonic=lambda: self.now)
        launch_config = LaunchConfig(["model"], worker_count) if self.is_launched else None

        def launch_peer(command, env, **popen_options):
            return FakePeer(self, env["TURNLINK_TOKEN"])

        with (
            patch("turnlink.bridge.server.worker.ManagedProcess", launch_peer),
            patch("turnlink.bridge.server.heartbeat._INTERVAL_SECONDS", 3600),  # this thread uses the real clock
            patch("turnlink.bridge.server.simulator_server.time", clock),
            patch("turnlink.bridge.server.shutdown.time", clock),
            patch("turnlink.bridge.server.connection.time", clock),
            patch("turnlink.bridge.protocol.stopwatch.time", clock),
        ):
            for _ in range(0 if self.is_launched else worker_count):
                FakePeer(self)
            with SimulatorServer(self, launch_config, DEADLINE_SECONDS) as server:
                server.run_episodes(queue)
                self.run_seconds = self.now - self.suspended_seconds
                self.is_finished = True
                for _ in range(200):  # lets the remaining peers send their hello
                    self.advance_time()
        for _ in range(200):
            self.advance_time()
        assert sorted(ended_episodes) == list(range(EPISODE_COUNT))
        assert queue.outcomes[0].tolist() == list(range(EPISODE_COUNT))
        assert not [peer.routing_id for peer in self.peers if peer.is_active]
        return queue


seeds = st.integers(0, 2**32)
worker_counts = st.integers(1, 3)


@given(seeds, st.booleans(), worker_counts, st.lists(st.just("suspend"), max_size=3))
def test_reordering_and_suspension_drop_no_peer(seed, is_launched, worker_count, faults):
    network = FakeNetwork(seed, is_launched, faults)
    assert not network.run_episodes(worker_count).retried_mask.any()
    assert len(network.peers) == worker_count
    assert network.run_seconds < TOLERANCE_SECONDS


@given(seeds, st.booleans(), worker_counts, st.lists(st.sampled_from(FAULTS), max_size=6))
def test_faults_are_recovered_without_waiting_for_deadline(seed, is_launched, worker_count, faults):
    network = FakeNetwork(seed, is_launched, faults)
    try:
        network.run_episodes(worker_count)
    except PeerError as error:
        assert "before sending a hello message" in str(error)
    else:
        assert network.run_seconds < TOLERANCE_SECONDS


@given(seeds, st.booleans(), st.integers(2, 3))
def test_hung_peer_delays_run_by_at_most_one_deadline(seed, is_launched, worker_count):
    network = FakeNetwork(seed, is_launched, ["hang"])
    network.run_episodes(worker_count)
    assert network.run_seconds < DEADLINE_SECONDS + TOLERANCE_SECONDS


@given(seeds, worker_counts, st.integers(0, EPISODE_COUNT - 1))
def test_error_identifies_hanging_episode(seed, worker_count, hanging_seed):
    network = FakeNetwork(seed, True, [], hanging_seed)
    with pytest.raises(PeerError, match=f"the episode with seed {hanging_seed} hung twice"):
        network.run_episodes(worker_count)
    # Bisecting a batch of four takes two deadlines, and the two attempts take one each.
    assert network.now < 4 * DEADLINE_SECONDS + TOLERANCE_SECONDS
