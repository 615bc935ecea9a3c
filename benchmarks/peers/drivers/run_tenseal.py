"""One image per request on TenSEAL: an im2col convolution, then its vector-matrix product.

`conv2d_im2col` pads 25 taps to 32, and 32 x 169 windows overflow the 4,096 slots. The client
therefore sends one ciphertext per im2col column, which also saves the level that packing the
channels would cost. That favours server time over request size.

`matmul` needs its input repeated across the slots, but adding or multiplying a plain list
touches only the first copy, which silently corrupts the next product. The server therefore
encrypts its biases and filter taps under the public key, ahead of the timed evaluation.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import tenseal as ts
from harness import Array, batches, clear_scores, make_trips, mnist, parse_arguments, report
from layers import Layer, read_layers
from tenseal import sealapi

DEGREE = 8192
PRIME_BITS = [37, 29, 29, 29, 29, 29, 36]  # 218 bits, the limit for 128-bit security
SCALE = 2.0**29


def cancel_scale_drift(layers: list[Layer]) -> list[Layer]:
    """TenSEAL treats every prime as equal to the scale; fold the difference into the weights."""
    primes = sealapi.CoeffModulus.Create(DEGREE, PRIME_BITS)[-2:0:-1]
    ratios = [1.0] + [prime.value() / SCALE for prime in primes]
    return [
        replace(layer, weight=layer.weight * ratios[2 * i] * ratios[2 * i + 1])
        for i, layer in enumerate(layers)
    ]


def encrypt(context: ts.Context, first: Layer, image: Array) -> list[ts.CKKSVector]:
    if first.weight.ndim == 2:
        return [ts.ckks_vector(context, image.ravel())]
    columns = np.tile(first.windows(image)[0].T, len(first.weight))
    return [ts.ckks_vector(context, column) for column in columns]


class Server:
    def __init__(self, context: ts.Context, layers: list[Layer], image: Array) -> None:
        first, self.taps = layers[0], []
        biases = [layer.bias for layer in layers]
        if first.weight.ndim == 4:
            positions = first.windows(image).shape[1]
            taps = first.weight.reshape(len(first.weight), -1).repeat(positions, 0).T
            self.taps = [ts.ckks_vector(context, tap) for tap in taps]
            biases[0] = first.bias.repeat(positions)
        self.biases = [ts.ckks_vector(context, bias) for bias in biases]
        self.matrices = [ts.plain_tensor(d.weight.T) for d in layers if d.weight.ndim == 2]

    def evaluate(self, request: list[ts.CKKSVector]) -> ts.CKKSVector:
        matrices = iter(self.matrices)
        if self.taps:
            products = [column * tap for column, tap in zip(request, self.taps, strict=True)]
            x = sum(products[1:], products[0]) + self.biases[0]
        else:
            x = request[0].matmul(next(matrices)) + self.biases[0]
        for matrix, bias in zip(matrices, self.biases[1:], strict=True):
            x = x.square().matmul(matrix) + bias
        return x


def main() -> None:
    args = parse_arguments(__doc__)
    context = ts.context(
        ts.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=PRIME_BITS, n_threads=args.threads
    )
    context.global_scale = SCALE
    context.generate_galois_keys()
    layers, images = cancel_scale_drift(read_layers(args.path)), batches(args, mnist("test"))

    server = Server(context, layers, images[0])
    trips = make_trips(
        images, partial(encrypt, context, layers[0]), server.evaluate, ts.CKKSVector.decrypt
    )
    request_bytes = sum(len(vector.serialize()) for vector in trips.request)
    key_bytes = len(context.serialize(save_secret_key=False))
    report("tenseal", trips, clear_scores(args.path, images), request_bytes, key_bytes)


if __name__ == "__main__":
    main()
