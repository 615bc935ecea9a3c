"""A member's side of a training. Its share of the key lives in memory, and ends with it."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.encryption import encrypt
from hecompile.crypto.rlwe.keys import SwitchingKey
from hecompile.crypto.rlwe.switching import SizedKey
from hecompile.crypto.rlwe.threshold import sharing
from hecompile.crypto.rlwe.threshold.decryption import decryption_share
from hecompile.crypto.rlwe.threshold.ledger import RefusalError
from hecompile.crypto.rlwe.threshold.refresh import refresh_share
from hecompile.errors import FileError
from hecompile.federated import parcels
from hecompile.federated.joint_key import KeyMember, Ready, Share
from hecompile.federated.members import Identity, Members
from hecompile.federated.messages import Signed, digest, encode
from hecompile.federated.parcels import Parcel
from hecompile.federated.training import plan, records, statistics
from hecompile.federated.training.layer import SQUARED
from hecompile.federated.training.losses import Objective
from hecompile.federated.training.plan import BASE_LIMBS, DEGREE, TOP_LIMBS, Descent, Layout
from hecompile.federated.training.products import Products
from hecompile.federated.training.task import Examples, Task

_LARGEST_LOSS = 1e30


class Member(KeyMember):
    """Answers a coordinator about one party's examples."""

    requests = records.Request

    def __init__(
        self,
        members: Members,
        identity: Identity,
        task: Task,
        examples: Examples,
        columns: Sequence[str] = (),
    ) -> None:
        headings = digest(*(column.encode() for column in columns)) if columns else b""
        facts = encode(records.Facts(len(examples.features), headings))
        super().__init__(members, identity, task.id, plan.context(), TOP_LIMBS, facts)
        self._training, self._examples, self._steps_taken = task, examples, 0
        self.trained: onnx.ModelProto | None = None

    @cached_property
    def layout(self) -> Layout:
        return Layout(self._training, records.row_counts(self.assembly))

    def wanted_keys(self) -> Sequence[SizedKey]:
        return self.layout.keys

    def after_keys(self) -> Any:
        return records.Describe

    @property
    def _quorum(self) -> range:
        return range(self.members.threshold)

    def _on_describe(self, _: records.Describe) -> Signed:
        features, targets = self._examples.features, self._examples.targets
        self._expected = records.OpenSum | records.Standardize
        sums = statistics.moments(
            np.hstack([features, targets]) if self._training.loss == SQUARED else features
        )
        return self._upload(sums, 0)

    def _on_standardize(self, request: records.Standardize) -> Signed:
        task, given = self._training, request.standardization
        if {len(given.means), len(given.deviations)} != {sum(task.weights.shape) - 1}:
            raise FileError("the standardization has the wrong size")
        self._standardization, examples = given, self._examples
        self._objective = Objective.of(
            task.loss, *given.applied(examples.features, examples.targets)
        )
        if not np.isfinite(self._objective.rows.sum() + self._objective.targets.sum()):
            raise FileError("the standardization is not finite")
        with np.errstate(all="ignore"):
            loss = np.fmin(self._objective.value(given.standardized(task.weights)), _LARGEST_LOSS)
        self._expected = records.OpenSum | records.Start
        return self._upload([self._objective.curvature(), float(loss)], 1)

    def _upload(self, values: Sequence[float | Fraction], number: int) -> Signed:
        upload = encrypt(self.public_key, statistics.as_plaintext(self.context, values))
        self._sum_number = number
        return self.sign(records.Summand(number, Parcel.of(upload)))

    def _on_opensum(self, request: records.OpenSum) -> Share:
        """It adds the signed uploads itself, so that nothing but their sum is opened."""
        summands = self.assembly.from_each(request.uploads, records.Summand)
        if {summand.number for summand in summands} != {self._sum_number}:
            raise RefusalError("the uploads belong to different sums")
        masks = sharing.total(
            summand.upload.ciphertext(self.context, 1, TOP_LIMBS).parts[1] for summand in summands
        )
        share = decryption_share(self.key_share, masks, self._quorum, self.layout.sum_flooding)
        return Share(parcels.packed(share))

    def _on_start(self, start: records.Start) -> Ready:
        context, own = self.context, self._standardization.standardized(self._training.weights)
        self._descent = Descent(self.layout, start.curvature, own if start.is_warm else 0 * own)
        keys = [
            SwitchingKey(
                context, key.packed(context, sized.limbs, sized.basis(context.ring)), sized
            )
            for key, sized in zip(start.keys, self.layout.keys, strict=False)
        ]
        self._products = Products(self._descent, self.name, self._objective, keys)
        constant, base = self._products.constant_gradient(), context.ring.basis(BASE_LIMBS)
        self._constant_gradient = Polynomials.from_integers(context, constant, base)
        self._expected = records.Forward
        return Ready()

    def _on_forward(self, request: records.Forward) -> records.Tiles:
        layout = self.layout
        weights = request.weights.ciphertext(self.context, layout.outputs, layout.product_limbs)
        self._expected = records.Refresh | records.Backward
        return records.Tiles([self._hidden(tile) for tile in self._products.margins(weights)])

    def _on_backward(self, request: records.Backward) -> Parcel:
        layout = self.layout
        if len(request.links) != len(layout.tiles(self.name)):
            raise FileError("the request has the wrong number of tiles")
        form = (self.context, layout.margins, layout.product_limbs)
        gradient = self._products.gradient([link.ciphertext(*form) for link in request.links])
        self._steps_taken += 1
        is_last = self._steps_taken == self._training.settings.steps
        following = records.Open | records.Finish if is_last else records.Forward
        self._expected = records.Refresh | following
        return self._hidden(gradient + self._constant_gradient)

    def _hidden(self, product: Ciphertext) -> Parcel:
        """Without a fresh encryption of zero, a product's second part would show the rows."""
        zeros = encrypt(self.public_key, np.zeros((len(product), DEGREE)), BASE_LIMBS)
        return Parcel.of(product + zeros)

    def _on_refresh(self, request: records.Refresh) -> records.Refreshing:
        masks, bits = self._masks(request.masks, request.count), self.layout.value_bits
        share = refresh_share(self.key_share, masks, self._quorum, bits, request.limbs)
        return records.Refreshing(
            parcels.packed(share.decrypting), parcels.packed(share.encrypting)
        )

    def _on_open(self, request: records.Open) -> Share:
        masks, self._expected = self._masks(request.masks, self.layout.outputs), records.Finish
        share = decryption_share(self.key_share, masks, self._quorum, self._descent.flooding)
        return Share(parcels.packed(share))

    def _masks(self, content: memoryview, count: int) -> Polynomials:
        return parcels.unpacked(self.context, content, count, self.context.ring.basis(BASE_LIMBS))

    def _on_finish(self, finish: records.Finish) -> Ready:
        if list(map(len, finish.weights)) != [self.layout.outputs] * self.layout.inputs:
            raise FileError("the weights have the wrong shape")
        weights, self._expected = self._standardization.restored(np.array(finish.weights)), ()
        self.trained = self._training.trained(weights)
        return Ready()
