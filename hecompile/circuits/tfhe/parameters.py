"""What Concrete's description of keys and ciphertexts implies, and whether it is safe."""

import json
from copy import deepcopy
from math import prod
from typing import Any

from hecompile.errors import FileError

_WORD = 8
# Concrete's own curve for 128 bits: the least log2 of the noise's deviation, by dimension.
_SLOPE, _INTERCEPT, _LEAST_LOG_NOISE = -0.025696778711484593, 2.675931372549016, -62
_DIMENSIONS = range(450, (1 << 17) + 1)


class Parameters:
    def __init__(self, description: str) -> None:
        """The client checks for itself, since client.hec may come from the server."""
        try:
            self._whole = json.loads(description)
            keys, (circuit,) = self._whole["keyset"], self._whole["circuits"]
            self.dimensions = [key["params"]["lweDimension"] for key in keys["lweSecretKeys"]]
            self._bootstrap = [key["params"] for key in keys["lweBootstrapKeys"]]
            self._switch = [key["params"] for key in keys["lweKeyswitchKeys"]]
            self.output_bytes = [_gate_bytes(gate) for gate in circuit["outputs"]]
            secure = self._is_secure(keys, circuit["inputs"])
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise FileError(
                f"the program's TFHE parameters are malformed ({error!r}); compile it again"
            ) from error
        if not secure:
            raise FileError(
                "the program's TFHE parameters give less than 128 bits of security; do not use it"
            )

    @property
    def key_bytes(self) -> int:
        """The evaluation key as it travels: each encryption's mask is replaced by a seed."""
        rows = sum(_bootstrap_words(key) for key in self._bootstrap)
        return _WORD * (rows + sum(_switch_words(key) for key in self._switch))

    @property
    def expanded_key_bytes(self) -> int:
        rows = sum(_bootstrap_words(key) * (key["glweDimension"] + 1) for key in self._bootstrap)
        switch = sum(_switch_words(key) * (key["outputLweDimension"] + 1) for key in self._switch)
        return _WORD * (rows + switch)

    @property
    def ciphertext_bytes(self) -> int:
        return int(_WORD * (max(self.dimensions) + 1))

    def summary(self) -> dict[str, int]:
        found = {"lwe_dimension": min(self.dimensions)}
        for key in self._bootstrap[:1]:
            found["glwe_dimension"] = key["glweDimension"]
            found["polynomial_size"] = key["polynomialSize"]
            found["decomposition_levels"] = key["levelCount"]
        return found

    def with_input_sizes(self, sizes: list[int]) -> str:
        whole = deepcopy(self._whole)
        for gate, size in zip(whole["circuits"][0]["inputs"], sizes, strict=True):
            kind = gate["typeInfo"]["lweCiphertext"]
            for shape in gate["rawInfo"]["shape"], kind["abstractShape"], kind["concreteShape"]:
                shape["dimensions"][0] = size
        return json.dumps(whole)

    def without_evaluation_keys(self) -> str:
        """A description from which Concrete makes the secrets alone, which takes no time."""
        keys = {**self._whole["keyset"], "lweBootstrapKeys": [], "lweKeyswitchKeys": []}
        return json.dumps({**self._whole, "keyset": keys})

    def _is_secure(self, keys: Any, inputs: Any) -> bool:
        # Each kind of encryption: the secret it is under, the dimension it claims, and its noise.
        encryptions = []
        for gate in inputs:
            made = gate["typeInfo"]["lweCiphertext"]["encryption"]
            encryptions.append((made["keyId"], made["lweDimension"], made["variance"]))
        for key, made in zip(keys["lweBootstrapKeys"], self._bootstrap, strict=True):
            dimension = made["glweDimension"] * made["polynomialSize"]
            encryptions.append((key["outputId"], dimension, made["variance"]))
        for key, made in zip(keys["lweKeyswitchKeys"], self._switch, strict=True):
            encryptions.append((key["outputId"], made["outputLweDimension"], made["variance"]))
        return (
            not keys["packingKeyswitchKeys"]
            and [key["id"] for key in keys["lweSecretKeys"]] == list(range(len(self.dimensions)))
            and all(dimension in _DIMENSIONS for dimension in self.dimensions)
            and all(
                secret >= 0
                and self.dimensions[secret] == dimension
                and 0.999 * _least_variance(dimension) <= variance < 1
                for secret, dimension, variance in encryptions
            )
        )


def _least_variance(dimension: int) -> float:
    return float(4 ** max(_SLOPE * dimension + _INTERCEPT, _LEAST_LOG_NOISE))


def _gate_bytes(gate: Any) -> int:
    return int(_WORD * prod(gate["rawInfo"]["shape"]["dimensions"]))


def _bootstrap_words(key: Any) -> int:
    rows = key["inputLweDimension"] * key["levelCount"] * (key["glweDimension"] + 1)
    return int(rows * key["polynomialSize"])


def _switch_words(key: Any) -> int:
    return int(key["inputLweDimension"] * key["levelCount"])
