"""Hand-written batch evaluation on Microsoft SEAL: one ciphertext per pixel, one image per slot.

Weights are scalar plaintexts and zero weights are skipped. The whole network rescales once,
after the first square. Each layer's products are summed before any key switch, and the last
square is never relinearized. The binding holds the GIL, so --threads forks processes.
"""

import multiprocessing
from collections.abc import Callable

import numpy as np
import seal
from harness import Array, batches, clear_scores, make_trips, mnist, parse_arguments, report
from layers import Layer, read_layers

DEGREE = 8192
PRIME_BITS = [56, 56, 48, 58]  # the last is the key-switching prime; 218 bits is the limit
INPUT_SCALE = 2.0**23
WEIGHT_SCALE = 2.0**15

Ciphertexts = list[seal.Ciphertext]
_job: Callable[[int], seal.Ciphertext]  # inherited by forked workers; closures do not pickle


def _run_job(index: int) -> bytes:
    return _job(index).to_string()


def as_matrix(layer: Layer) -> tuple[Array, Array]:
    if layer.weight.ndim == 2:
        return layer.weight, layer.bias
    windows = layer.windows(np.eye(784).reshape(784, 1, 28, 28))
    filters = layer.weight.reshape(len(layer.weight), -1)
    matrix = (windows @ filters.T).transpose(2, 1, 0).reshape(-1, 784)
    return matrix, layer.bias.repeat(windows.shape[1])


class Server:
    def __init__(
        self, context: seal.SEALContext, key: seal.RelinKeys, layers: list[Layer], workers: int
    ) -> None:
        self.context, self.key, self.workers = context, key, workers
        self.evaluator, self.encoder = seal.Evaluator(context), seal.CKKSEncoder(context)
        self.layers = []
        for matrix, bias in map(as_matrix, layers):
            rows = np.rint(matrix * WEIGHT_SCALE) / WEIGHT_SCALE
            terms = [[(i, w) for i, w in enumerate(row) if w] for row in rows.tolist()]
            self.layers.append((terms, bias.tolist()))

    def constant(self, value: float, scale: float, like: seal.Ciphertext) -> seal.Plaintext:
        plain = self.encoder.encode(value, scale)
        self.evaluator.mod_switch_to_inplace(plain, like.parms_id())
        return plain

    def neuron(self, depth: int, index: int, inputs: Ciphertexts) -> seal.Ciphertext:
        evaluator, (terms, bias) = self.evaluator, self.layers[depth]
        products = (
            evaluator.multiply_plain(inputs[i], self.constant(w, WEIGHT_SCALE, inputs[i]))
            for i, w in terms[index]
        )
        total = next(products)
        for product in products:
            evaluator.add_inplace(total, product)
        evaluator.add_plain_inplace(total, self.constant(bias[index], total.scale(), total))
        if depth < len(self.layers) - 1:
            evaluator.square_inplace(total)
        if depth == 0:
            # Deferring this leaves the next layer 9 polynomials per product instead of 4.
            evaluator.relinearize_inplace(total, self.key)
            evaluator.rescale_to_next_inplace(total)
        return total

    def layer(self, depth: int, inputs: Ciphertexts) -> Ciphertexts:
        global _job
        indices = range(len(self.layers[depth][1]))
        if self.workers == 1:
            return [self.neuron(depth, index, inputs) for index in indices]
        _job = lambda index: self.neuron(depth, index, inputs)  # noqa: E731
        with multiprocessing.get_context("fork").Pool(self.workers) as pool:
            return [self.context.from_cipher_str(blob) for blob in pool.imap(_run_job, indices)]

    def evaluate(self, values: Ciphertexts) -> Ciphertexts:
        for depth in range(len(self.layers)):
            values = self.layer(depth, values)
        return values


def main() -> None:
    args = parse_arguments(__doc__, max_batch_size=DEGREE // 2)
    parameters = seal.EncryptionParameters(seal.scheme_type.ckks)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, PRIME_BITS))
    context = seal.SEALContext(parameters)  # enforces 128-bit security
    keys, encoder = seal.KeyGenerator(context), seal.CKKSEncoder(context)
    encryptor = seal.Encryptor(context, keys.secret_key())
    decryptor = seal.Decryptor(context, keys.secret_key())
    server = Server(context, keys.create_relin_keys(), read_layers(args.path), args.threads)

    def encrypt(images: Array) -> Ciphertexts:
        pixels = np.ascontiguousarray(images.reshape(len(images), -1).T, dtype=float)
        return [encryptor.encrypt_symmetric(encoder.encode(row, INPUT_SCALE)) for row in pixels]

    def decrypt(response: Ciphertexts) -> Array:
        logits = np.array([encoder.decode(decryptor.decrypt(c)) for c in response])
        return logits.T[: args.batch_size]

    images = batches(args, mnist("test"))
    trips = make_trips(images, encrypt, server.evaluate, decrypt)
    sizes = sum(len(c.to_string()) for c in trips.request), len(server.key.to_string())
    report("seal-python", trips, clear_scores(args.path, images), *sizes)


if __name__ == "__main__":
    main()
