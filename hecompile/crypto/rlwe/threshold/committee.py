"""Every member of a threshold key in one process, with the real protocols."""

from collections.abc import Iterator, Sequence

from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.rlwe import sampling
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.keys import PublicKey, SecretKey, SwitchingKey
from hecompile.crypto.rlwe.switching import SQUARE, SizedKey
from hecompile.crypto.rlwe.threshold import relinearization
from hecompile.crypto.rlwe.threshold.decryption import combine, decryption_share
from hecompile.crypto.rlwe.threshold.flooding import Flooding
from hecompile.crypto.rlwe.threshold.refresh import refresh_share, refreshed
from hecompile.crypto.rlwe.threshold.sharing import KeyShare, deal, total
from hecompile.errors import OptionError


class Committee:
    """`members` who make a key together. By default, the first `threshold` of them answer."""

    def __init__(self, context: Context, members: int, threshold: int) -> None:
        self.context, self.threshold = context, threshold
        self.secrets = [SecretKey(context) for _ in range(members)]
        held = total(deal(secret, members, threshold) for secret in self.secrets)
        self.shares = [KeyShare(i, threshold, held[i : i + 1]) for i in range(members)]

    def public_key(self, limbs: int | None = None) -> PublicKey:
        seed = sampling.seed()
        return PublicKey.join([secret.public_key(limbs, seed) for secret in self.secrets])

    def switching_key(self, sized: SizedKey) -> SwitchingKey:
        seed = sampling.seed()
        if sized.key.purpose != SQUARE:
            shares = self.context.map(lambda own: own.switching_key(sized, seed), self.secrets)
            return SwitchingKey.join(shares)
        sides = [relinearization.RelinearizationRounds(own, sized, seed) for own in self.secrets]
        joined = relinearization.join_first([side.first for side in sides])
        return relinearization.join_second(sized, joined, [side.second(joined) for side in sides])

    def switching_keys(self, wanted: Sequence[SizedKey]) -> Iterator[SwitchingKey]:
        return map(self.switching_key, wanted)

    def decrypt(
        self, ciphertext: Ciphertext, flooding: Flooding, quorum: Sequence[int] | None = None
    ) -> Polynomials:
        quorum = self._quorum(ciphertext, quorum)
        bodies, masks = ciphertext.parts
        shares = (decryption_share(self.shares[i], masks, quorum, flooding) for i in quorum)
        return combine(bodies, shares)

    def refresh(
        self,
        ciphertext: Ciphertext,
        value_bits: int,
        limbs: int | None = None,
        quorum: Sequence[int] | None = None,
    ) -> Ciphertext:
        chosen, masks = self._quorum(ciphertext, quorum), ciphertext.parts[1]
        wanted = limbs or len(self.context.ring.primes)
        shares = self.context.map(
            lambda i: refresh_share(self.shares[i], masks, chosen, value_bits, wanted), chosen
        )
        return refreshed(ciphertext, shares)

    def _quorum(self, ciphertext: Ciphertext, quorum: Sequence[int] | None) -> Sequence[int]:
        if len(ciphertext.parts) != 2:
            raise OptionError("relinearize a product before the committee works on it")
        return range(self.threshold) if quorum is None else quorum
