"""Detection of duplicate policies."""

from collections.abc import Sequence

from ..policies import Policy


def find_equal_policy(policies: Sequence[Policy], policy: Policy, ignore_inputs: bool = False) -> int | None:
    """Return the index of the first of `policies` that equals `policy`, or None.

    Equal policies have the same type, signature and fingerprint. With `ignore_inputs`, only the outputs and the
    fingerprints are compared, so that equal constants match even if they declare different inputs.
    """
    for index, candidate in enumerate(policies):
        if ignore_inputs:
            is_comparable = candidate.signature.outputs == policy.signature.outputs
        else:
            is_comparable = type(candidate) is type(policy) and candidate.signature == policy.signature
        if candidate is policy or (is_comparable and candidate.compute_fingerprint() == policy.compute_fingerprint()):
            return index
    return None
