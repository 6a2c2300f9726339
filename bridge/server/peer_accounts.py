"""Identification of the operating system account at the other end of a local connection."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys

SocketAddress = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NLMSG_ERROR = 2
_TCP_LISTEN = 10
_ALL_BITS = 0xFFFFFFFF
_NETLINK_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_DIAG_REPLY = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode
# From sys/un.h of macOS and FreeBSD.
_SOL_LOCAL = 0
_LOCAL_PEERCRED = 1
_XUCRED_MAX_BYTES = 128


def is_peer_same_account(connection: socket.socket) -> bool:
    """Return whether the other end of `connection`, a loopback TCP or Unix socket, belongs to this process's account.

    Raises:
        OSError: If the owner cannot be determined, for example because the peer has closed its socket.
    """
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return _get_unix_peer_uid(connection) == os.geteuid()
    peer_address, local_address = connection.getpeername()[:2], connection.getsockname()[:2]
    if sys.platform == "linux" and (uid := _query_tcp_socket_uid(peer_address, local_address)) is not None:
        return uid == os.geteuid()
    return _is_socket_of_current_account(peer_address, local_address)


def _get_unix_peer_uid(connection: socket.socket) -> int:
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    else:
        credentials = connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERCRED, _XUCRED_MAX_BYTES)
    return int(struct.unpack_from("=4xI", credentials)[0])  # the second field of both ucred and xucred


def _query_tcp_socket_uid(source: SocketAddress, destination: SocketAddress) -> int | None:
    """Return the owner of the TCP socket from `source` to `destination`, or None if Linux's sock_diag has no answer.

    Some kernels and sandboxes lack sock_diag. Raise `OSError` if the socket has been closed.
    """
    source_ip, destination_ip = (ipaddress.ip_address(host) for host, _ in (source, destination))
    family = socket.AF_INET if source_ip.version == 4 else socket.AF_INET6
    request = (  # inet_diag_req_v2, for any state, interface and cookie
        struct.pack("=BB2xI", family, socket.IPPROTO_TCP, _ALL_BITS)
        + struct.pack("!HH16s16s", source[1], destination[1], source_ip.packed, destination_ip.packed)
        + struct.pack("=III", 0, _ALL_BITS, _ALL_BITS)
    )
    header = _NETLINK_HEADER.pack(_NETLINK_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink_socket:
            netlink_socket.send(header + request)
            reply = netlink_socket.recv(8192, socket.MSG_DONTWAIT)  # the kernel replies during `send`
    except OSError:
        return None
    if _NETLINK_HEADER.unpack_from(reply)[1] == _NLMSG_ERROR:
        return None
    state, uid, inode = _DIAG_REPLY.unpack_from(reply, _NETLINK_HEADER.size)
    # A closed socket has no inode and may report uid 0. Without an exact match, the kernel returns a listening socket.
    if not inode or state == _TCP_LISTEN:
        raise OSError(errno.ENOTCONN, "the peer has closed its socket")
    return int(uid)


def _is_socket_of_current_account(source: SocketAddress, destination: SocketAddress) -> bool:
    """Return whether a process of this account has the TCP socket from `source` to `destination`."""
    try:
        import psutil  # a dependency of turnlink, but not of the standalone client
    except ImportError:
        raise OSError("psutil is not installed") from None
    current_username = psutil.Process().username()
    expected_addresses = [source, destination]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            for candidate in process.net_connections("tcp") if process.username() == current_username else ():
                addresses = filter(None, (candidate.laddr, candidate.raddr))
                # Java connects to an IPv4 address from an IPv6 socket.
                if [(host.removeprefix("::ffff:"), port) for host, port in addresses] == expected_addresses:
                    return True
    return False
