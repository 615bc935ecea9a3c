"""One image per request on Orion (Lattigo back end), rebuilt from the ONNX weights.

Evaluation is single-threaded; --threads only caps the Go runtime.
Orion cannot serialize a ciphertext, so both sizes are computed, at 8 bytes per residue.
"""

import math
import os
from dataclasses import replace

import orion
import orion.nn as on
import torch
from harness import Array, batches, clear_scores, make_trips, mnist, parse_arguments, report
from layers import Layer, read_layers

LOG_DEGREE = 13
LOG_Q, LOG_P = [29, 26, 26, 26, 26, 26], [29, 29]  # 217 bits; 218 is the 128-bit limit
BSGS_RATIO = 8  # baby steps per giant step; a little faster than the default of 2
CONFIG = {
    "ckks_params": {
        "LogN": LOG_DEGREE,
        "LogQ": LOG_Q,
        "LogP": LOG_P,
        "LogScale": LOG_Q[-1],
        "H": 2**LOG_DEGREE * 2 // 3,  # as dense as the uniform ternary secret of the standard
        "RingType": "Standard",
    },
    "orion": {"embedding_method": "hybrid", "backend": "lattigo", "debug": False},
}


def cancel_scale_drift(layers: list[Layer], primes: list[int]) -> list[Layer]:
    """Orion's square treats its prime as equal to the scale; fold the difference into weights."""
    ratios = [1.0] + [prime / 2 ** LOG_Q[-1] for prime in primes[-2:0:-2]]
    return [
        replace(layer, weight=layer.weight * r) for layer, r in zip(layers, ratios, strict=True)
    ]


def affine_module(layer: Layer) -> on.Module:
    outputs, inputs, *kernel = layer.weight.shape
    if kernel:
        module = on.Conv2d(
            inputs, outputs, kernel[0], layer.stride, layer.pad, bsgs_ratio=BSGS_RATIO
        )
    else:
        module = on.Linear(inputs, outputs, bsgs_ratio=BSGS_RATIO)
    module.weight.data = torch.tensor(layer.weight, dtype=torch.float32)
    module.bias.data = torch.tensor(layer.bias, dtype=torch.float32)
    return module


class Network(on.Module):
    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        steps = [step for layer in layers for step in (affine_module(layer), on.Quad())][:-1]
        first_dense = next(i for i, step in enumerate(steps) if isinstance(step, on.Linear))
        steps.insert(first_dense, on.Flatten())
        self.steps = torch.nn.Sequential(*steps)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.steps(x)


def main() -> None:
    args = parse_arguments(__doc__)
    os.environ["GOMAXPROCS"] = str(args.threads)  # read when init_scheme loads Lattigo
    torch.set_num_threads(args.threads)
    scheme = orion.init_scheme(CONFIG)
    images = batches(args, mnist("test"))
    primes = scheme.encoder.get_moduli_chain()
    network = Network(cancel_scale_drift(read_layers(args.path), primes))
    network.eval()
    orion.fit(network, torch.from_numpy(images[0]))  # records shapes; squares need no ranges
    level = orion.compile(network)
    network.he()

    def encrypt(image: Array) -> object:
        return orion.encrypt(orion.encode(torch.from_numpy(image), level))

    trips = make_trips(images, encrypt, network, lambda logits: logits.decrypt().decode().numpy())

    limb_pair_bytes = 2 * 8 * 2**LOG_DEGREE
    hybrid_keys = max(getattr(step, "output_rotations", 0) for step in network.steps)
    keys = 1 + hybrid_keys + len(scheme.lt_evaluator.saved_rotation_keys)
    digits = math.ceil(len(LOG_Q) / len(LOG_P))
    key_bytes = keys * digits * len(LOG_Q + LOG_P) * limb_pair_bytes
    request_bytes = (level + 1) * limb_pair_bytes
    report("orion-fhe", trips, clear_scores(args.path, images), request_bytes, key_bytes)


if __name__ == "__main__":
    main()
