"""The interface of a rule extractor."""

from typing import NamedTuple, Protocol

from ..bridge.errors import TurnlinkError
from ..learner.imitation.dataset import ImitationDataset
from ..learner.policies import RuleList


class UnsupportedPolicyError(TurnlinkError):
    """Raised when an extractor does not support the given policy."""


class ExtractorOutput(NamedTuple):
    """The result of an extractor.

    Attributes:
        rules: Rules over the teacher's inputs. If they are the teacher itself, their numbers are not rounded.
        notes: Lines to print below `rules`.
        alternatives: Other lists, one of which replaces `rules` if validation episodes favor it.
    """

    rules: RuleList
    notes: tuple[str, ...] = ()
    alternatives: tuple[RuleList, ...] = ()


class Extractor(Protocol):
    """The interface of a plugin that extracts rules from a policy."""

    def extract(self, dataset: ImitationDataset) -> ExtractorOutput:
        """Return rules that imitate `dataset.teacher`, using at most the remaining budget of `dataset.arena`."""
