"""The base class of policies that exist only in memory, such as wrappers that add exploration."""

from typing import Any, Self

from .base import Policy, Signature


class TransientPolicy(Policy):
    """A policy that can be played but not serialized.

    A subclass must still set `kind` and override `compute_fingerprint`, because checkpoint keys include both.
    """

    def to_dict(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} is a transient policy and cannot be serialized")

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        raise TypeError(f"{cls.__name__} is a transient policy and cannot be deserialized")
