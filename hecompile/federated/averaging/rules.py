"""What the members of an average agree on beforehand."""

from math import inf
from typing import Any, Self

import msgspec
import numpy as np

from hecompile.errors import OptionError
from hecompile.federated.members import Members, check_threshold
from hecompile.federated.messages import Record

NORM, MULTI_KRUM = "norm", "multi-krum"
FEWEST_UPDATES = 3
FEWEST_SCREENED_PARAMETERS = 1000
MOST_PARAMETERS = 1 << 27


class Rules(Record, frozen=True, kw_only=True):
    """The keywords of `average`, and the table [average] of a members file."""

    threshold: int
    """How many members it takes to decrypt."""
    clip: float | None = None
    """The largest Euclidean norm of an update. By default, it follows the members' own norms."""
    defence: str | None = NORM
    attackers: int = 0
    """How many updates Multi-Krum leaves out."""
    max_weight: float | None = None
    """The cap on example counts. By default, ten times their median."""
    epsilon: float | None = None
    """With `delta`, the differential privacy of a member's updates over all the `rounds`."""
    delta: float = 1e-5
    rounds: int = 1
    reveal_to_auditor: bool = False
    """Screen even updates so short that the auditor's measurements give much of them away."""

    @classmethod
    def of(cls, members: int, options: dict[str, Any]) -> Self:
        """The rules for this many members. The threshold is by default a majority."""
        given = {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()}
        if given.get("threshold") is None:
            given["threshold"] = members // 2 + 1
        if given.get("defence") == "none":
            given["defence"] = None
        try:
            rules = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise OptionError(f"the rules of the average are not valid: {error}") from error
        rules.check(members)
        return rules

    @classmethod
    def of_file(cls, members: Members) -> Self:
        table = members.tables.get("average", {})
        if "threshold" in table:
            raise OptionError("the threshold belongs at the top of the members file")
        return cls.of(len(members.keys), {**table, "threshold": members.threshold})

    @property
    def fewest_updates(self) -> int:
        """No member opens a sum of fewer."""
        return max(FEWEST_UPDATES, self.threshold)

    @property
    def fewest_members(self) -> int:
        """With whom a round can start."""
        if self.defence != MULTI_KRUM:
            return self.fewest_updates
        return max(2 * self.attackers + 3, self.fewest_updates + self.attackers)

    def check(self, members: int) -> None:
        if members < FEWEST_UPDATES:
            raise OptionError(f"a mean hides its updates only among 3 or more, not {members}")
        check_threshold(self.threshold, members)
        if self.defence not in (NORM, MULTI_KRUM, None):
            raise OptionError(f"the defence is 'norm', 'multi-krum' or None, not {self.defence!r}")
        if (self.defence == MULTI_KRUM) != (self.attackers > 0) or self.attackers < 0:
            raise OptionError("defence='multi-krum' and a positive number of attackers go together")
        if members < self.fewest_members:
            raise OptionError(
                f"Multi-Krum against {self.attackers} attackers, with a threshold of "
                f"{self.threshold}, needs {self.fewest_members} members, not {members}"
            )
        for name in ("clip", "max_weight", "epsilon", "rounds"):
            if (value := getattr(self, name)) is not None and not 1e-100 < value < inf:
                raise OptionError(f"{name} must be a positive number, not {value}")
        if self.epsilon is not None:
            self._check_privacy()

    def _check_privacy(self) -> None:
        if not 0 < self.delta < 1:
            raise OptionError(f"delta must be between 0 and 1, not {self.delta}")
        if self.clip is None:
            raise OptionError("differential privacy needs a clip that is chosen beforehand")
        if self.defence == MULTI_KRUM:
            raise OptionError(
                "under Multi-Krum one member changes which others are kept, which epsilon does "
                "not cover; use defence='norm' with differential privacy"
            )

    def check_size(self, parameters: int) -> None:
        if not 0 < parameters <= MOST_PARAMETERS:
            raise OptionError(f"an update has 1 to {MOST_PARAMETERS:,} values, not {parameters:,}")
        if self.defence and parameters < FEWEST_SCREENED_PARAMETERS and not self.reveal_to_auditor:
            raise OptionError(
                f"screening shows the auditor 64 measurements of each update, too many for one of "
                f"{parameters} values; set defence to None, or reveal_to_auditor to accept that"
            )
