"""A program's committee as users make one: all in one process, or each member in its own."""

from collections.abc import Callable, Sequence
from typing import Any

from hecompile.common.disk import PathLike
from hecompile.errors import OptionError
from hecompile.federated.joint_key import in_process
from hecompile.federated.journal import Journal
from hecompile.federated.members import Identity, Members
from hecompile.federated.opening import Shareholder
from hecompile.federated.programs import CommitteeProgram, JointKeys, KeyShareFile, ProgramMember
from hecompile.runtime.formats.key_and_ciphertext_files import PublicKey, Response
from hecompile.runtime.interface.results import Outputs
from hecompile.runtime.program import Program


class Committee:
    """Every member of a program's key in one process, with the real protocols.

    Owners encrypt with `public_key`, and the server runs with `evaluation_key`.
    """

    def __init__(self, program: Program | PathLike) -> None:
        own = CommitteeProgram(program)
        identities = [Identity() for _ in range(own.terms.members)]
        listed = Members({str(i): a.public for i, a in enumerate(identities)}, own.terms.threshold)
        sides = [ProgramMember(own, listed, identity, "0") for identity in identities]
        keys = JointKeys.made(in_process(sides), own, listed, "0")
        self.public_key, self.evaluation_key = keys.public_key, keys.evaluation_key
        self.members = [Shareholder(own, s.identity, s.share_file) for s in sides if s.share_file]
        """The first is the receiver."""
        self.journals = [Journal() for _ in sides]

    def decrypt(
        self, response: Response | PathLike, quorum: Sequence[int] | None = None
    ) -> Outputs:
        """What the model returns, by the shares of these members. By default the first answer."""
        terms = self.members[0].program.terms
        quorum = range(terms.threshold) if quorum is None else quorum
        if not set(quorum) <= set(range(terms.members)):
            raise OptionError(f"the members are numbered from 0 to {terms.members - 1}")
        names = [str(number) for number in quorum]
        shares = [self.members[i].share(response, names, self.journals[i]) for i in quorum]
        return self.members[0].results(response, shares).checked()

    def __del__(self) -> None:
        for journal in getattr(self, "journals", ()):
            journal.close()


def coordinate_keys(
    program: Program | PathLike,
    members: PathLike,
    receiver: str,
    on_ready: Callable[[str], None] = lambda url: None,
    **settings: Any,
) -> JointKeys:
    """Coordinate the members' processes. `settings` are those of `Relay`."""
    from hecompile.federated.relay import Relay

    own, listed = CommitteeProgram(program), Members.load(members)
    own.task(listed, receiver)
    with Relay(listed.keys, **settings) as relay:
        on_ready(relay.url)
        return JointKeys.made(relay.exchange, own, listed, receiver)


def join_keys(
    url: str,
    program: Program | PathLike,
    members: PathLike,
    identity: PathLike,
    receiver: str,
    **connection: Any,
) -> tuple[KeyShareFile, PublicKey]:
    """This member's share, and the public key as it joined it. `connection` is for `attend`."""
    own, listed = CommitteeProgram(program), Members.load(members)
    member = ProgramMember(own, listed, Identity.load(identity), receiver)
    member.attend(url, lambda: member.share_file is not None, **connection)
    assert member.share_file
    return member.share_file, member.public_file
