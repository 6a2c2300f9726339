"""Network namespaces that stand for hosts on a private network. None of them is connected to the real network."""

import contextlib
import os
import shutil
import subprocess
from typing import NamedTuple

import pytest


class Host(NamedTuple):
    """A network namespace, which the process `pid` keeps alive."""

    pid: int
    ip_address: str

    @property
    def prefix(self):
        """The arguments that run a command on this host."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run_ip_commands(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def list_listening_addresses(self):
        output = subprocess.run([*self.prefix, "ss", "-Hltn"], capture_output=True, text=True, check=True).stdout
        return [line.split()[3] for line in output.splitlines()]


class PrivateNetwork(contextlib.ExitStack):
    """`host_count` hosts on one bridge. Skips the test without the tools or the privileges."""

    def __init__(self, host_count):
        super().__init__()
        if not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss"))) or os.geteuid():
            pytest.skip("needs root, util-linux and iproute2")
        if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            pytest.skip("cannot create network namespaces")
        self._switch = self._create_host("")
        self._switch.run_ip_commands("link add bridge0 type bridge", "link set bridge0 up")
        self.hosts = [self._create_host(f"10.0.0.{index + 1}") for index in range(host_count)]
        for host in self.hosts:
            self._switch.run_ip_commands(
                f"link add port{host.pid} type veth peer name eth0 netns {host.pid}",
                f"link set port{host.pid} master bridge0 up",
            )
            host.run_ip_commands("link set lo up", f"addr add {host.ip_address}/24 dev eth0", "link set eth0 up")

    def _create_host(self, ip_address):
        command = ["unshare", "--net", "sh", "-c", "echo; read _"]
        process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        process.stdout.readline()
        return Host(process.pid, ip_address)

    def disconnect_host(self, host):
        """Silently drop all packets from and to `host`."""
        self._switch.run_ip_commands(f"link set port{host.pid} nomaster")
