"""Concrete's description of a program's keys and ciphertexts: its sizes, and whether it is safe.

client.hec may come from the server, so every field is declared here and checked as it loads,
before Concrete sees any.
"""

from math import prod
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from hecompile.circuits.tfhe.instructions import WIDTH
from hecompile.circuits.tfhe.ports import Ports, require
from hecompile.errors import FileError

_WORD = 8
SEEDED_WORDS = 3
"""An input ciphertext is the seed of its mask, and its body."""
# Concrete's own curve for 128 bits: the least log2 of the noise's deviation, by dimension.
_SLOPE, _INTERCEPT, _LEAST_LOG_NOISE = -0.025696778711484593, 2.675931372549016, -62
_DIMENSIONS = range(450, (1 << 17) + 1)

_Index = Annotated[int, Meta(ge=0)]
_Count = Annotated[int, Meta(ge=1, lt=1 << 31)]
_Bits = Annotated[int, Meta(ge=1, le=64)]


class _Object(Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    """A JSON object of the description, with the names that Concrete gives its fields."""


class _Native(_Object):
    native: _Object


class _Modulus(_Object):
    modulus: _Native


class _Secret(_Object):
    lwe_dimension: _Count
    integer_precision: Literal[64]
    key_type: Literal["binary"]


class _SecretKey(_Object):
    id: _Index
    params: _Secret


class _Gadget(_Object):
    level_count: _Bits
    base_log: _Bits
    variance: float
    integer_precision: Literal[64]
    modulus: _Modulus
    key_type: Literal["binary"]
    input_lwe_dimension: _Count


class _Bootstrap(_Gadget):
    glwe_dimension: _Count
    polynomial_size: _Count

    @property
    def output_lwe_dimension(self) -> int:
        return self.glwe_dimension * self.polynomial_size

    @property
    def words(self) -> int:
        rows = self.input_lwe_dimension * self.level_count * (self.glwe_dimension + 1)
        return rows * self.polynomial_size


class _Switch(_Gadget):
    output_lwe_dimension: _Count

    @property
    def words(self) -> int:
        return self.input_lwe_dimension * self.level_count


class _EvaluationKey(_Object):
    id: _Index
    input_id: _Index
    output_id: _Index
    compression: Literal["seed"]


class _BootstrapKey(_EvaluationKey):
    params: _Bootstrap


class _SwitchKey(_EvaluationKey):
    params: _Switch


class _Keyset(_Object):
    lwe_secret_keys: Annotated[list[_SecretKey], Meta(min_length=1)]
    lwe_bootstrap_keys: list[_BootstrapKey]
    lwe_keyswitch_keys: list[_SwitchKey]
    packing_keyswitch_keys: tuple[()]


class _Shape(_Object):
    dimensions: list[_Count]


class _Raw(_Object):
    shape: _Shape
    integer_precision: Literal[64]
    is_signed: bool


class _Encryption(_Object):
    key_id: _Index
    variance: float
    lwe_dimension: _Count
    modulus: _Modulus


class _Integer(_Object):
    width: _Bits
    is_signed: bool
    mode: _Native


class _Encoding(_Object):
    integer: _Integer


class _Ciphertexts(_Object):
    abstract_shape: _Shape
    concrete_shape: _Shape
    integer_precision: Literal[64]
    encryption: _Encryption
    compression: Literal["seed", "none"]
    encoding: _Encoding


class _Type(_Object):
    lwe_ciphertext: _Ciphertexts


class _Gate(_Object):
    """An argument or a result of the native function."""

    raw_info: _Raw
    type_info: _Type

    @property
    def shapes(self) -> tuple[_Shape, ...]:
        kind = self.type_info.lwe_ciphertext
        return kind.abstract_shape, kind.concrete_shape, self.raw_info.shape

    def holds(self, bits: int, size: int, is_seeded: bool) -> bool:
        kind = self.type_info.lwe_ciphertext
        words = SEEDED_WORDS if is_seeded else kind.encryption.lwe_dimension + 1
        return (
            [shape.dimensions for shape in self.shapes] == [[size], [size, words], [size, words]]
            and kind.encoding.integer.width == bits
            and (kind.compression == "seed") == is_seeded
            and not (kind.encoding.integer.is_signed or self.raw_info.is_signed)
        )


class _Function(_Object):
    inputs: list[_Gate]
    outputs: list[_Gate]
    name: Literal["main"]


class _Program(_Object):
    keyset: _Keyset
    circuits: tuple[_Function]


class Parameters:
    def __init__(self, description: str, ports: Ports | None = None) -> None:
        """A client gives its `ports`, which the description then has to fit."""
        try:
            self._program = msgspec.json.decode(description, type=_Program)
            self._keyset, (self._function,) = self._program.keyset, self._program.circuits
            self.dimensions = [key.params.lwe_dimension for key in self._keyset.lwe_secret_keys]
            self._bootstrap = [key.params for key in self._keyset.lwe_bootstrap_keys]
            self._switch = [key.params for key in self._keyset.lwe_keyswitch_keys]
            if not self._is_secure():
                raise FileError(
                    "the program's TFHE parameters give less than 128 bits of security; do not "
                    "use it"
                )
            self._check_keys()
            if ports:
                self._check_gates(ports)
        except (IndexError, ValueError) as error:
            raise FileError(
                f"the program's TFHE parameters are malformed ({error}); compile it again"
            ) from error

    @property
    def output_bytes(self) -> list[int]:
        return [_WORD * prod(gate.raw_info.shape.dimensions) for gate in self._function.outputs]

    @property
    def key_bytes(self) -> int:
        """The evaluation key as it travels: each encryption's mask is replaced by a seed."""
        return _WORD * (sum(k.words for k in self._bootstrap) + sum(k.words for k in self._switch))

    @property
    def expanded_key_bytes(self) -> int:
        rows = sum(key.words * (key.glwe_dimension + 1) for key in self._bootstrap)
        switch = sum(key.words * (key.output_lwe_dimension + 1) for key in self._switch)
        return _WORD * (rows + switch)

    @property
    def ciphertext_bytes(self) -> int:
        return _WORD * (max(self.dimensions) + 1)

    def summary(self) -> dict[str, int]:
        found = {"lwe_dimension": min(self.dimensions)}
        for key in self._bootstrap[:1]:
            found["glwe_dimension"] = key.glwe_dimension
            found["polynomial_size"] = key.polynomial_size
            found["decomposition_levels"] = key.level_count
        return found

    def keyset(self) -> Any:
        """All that the keys depend on, as JSON values."""
        return msgspec.json.decode(msgspec.json.encode(self._keyset))

    def with_input_sizes(self, sizes: list[int]) -> str:
        program = msgspec.json.decode(msgspec.json.encode(self._program), type=_Program)
        for gate, size in zip(program.circuits[0].inputs, sizes, strict=True):
            for shape in gate.shapes:
                shape.dimensions[0] = size
        return msgspec.json.encode(program).decode()

    def without_evaluation_keys(self) -> str:
        """A description from which Concrete makes the secrets alone, which takes no time."""
        keyset = replace(self._keyset, lwe_bootstrap_keys=[], lwe_keyswitch_keys=[])
        return msgspec.json.encode(replace(self._program, keyset=keyset)).decode()

    @property
    def _evaluation_keys(self) -> list[_BootstrapKey | _SwitchKey]:
        return [*self._keyset.lwe_bootstrap_keys, *self._keyset.lwe_keyswitch_keys]

    def _is_secure(self) -> bool:
        gates = (*self._function.inputs, *self._function.outputs)
        # Each kind of encryption: the secret it is under, the dimension it claims, and its noise.
        encryptions = [
            (made.key_id, made.lwe_dimension, made.variance)
            for made in (gate.type_info.lwe_ciphertext.encryption for gate in gates)
        ] + [
            (key.output_id, key.params.output_lwe_dimension, key.params.variance)
            for key in self._evaluation_keys
        ]
        return all(dimension in _DIMENSIONS for dimension in self.dimensions) and all(
            self.dimensions[secret] == dimension
            and 0.999 * _least_variance(dimension) <= variance < 1
            for secret, dimension, variance in encryptions
        )

    def _check_keys(self) -> None:
        keyset = self._keyset
        for keys in (keyset.lwe_secret_keys, keyset.lwe_bootstrap_keys, keyset.lwe_keyswitch_keys):
            require([key.id for key in keys] == list(range(len(keys))), "the keys' numbering")
        for key in self._evaluation_keys:
            made = key.params
            require(made.input_lwe_dimension == self.dimensions[key.input_id], "a key's input")
            require(made.level_count * made.base_log <= 64, "a key's decomposition")
        # A ring of any other degree has small factors, and the curve does not hold for it.
        degrees = [key.polynomial_size for key in self._bootstrap]
        require(all(n >= 256 and n.bit_count() == 1 for n in degrees), "a ring's degree")

    def _check_gates(self, ports: Ports) -> None:
        inputs = zip(self._function.inputs, ports.input_sizes, strict=True)
        require(all(gate.holds(WIDTH, size, True) for gate, size in inputs), "an input")
        results = zip(self._function.outputs, ports.results, strict=True)
        require(all(gate.holds(*result, False) for gate, result in results), "a result")


def _least_variance(dimension: int) -> float:
    return float(4 ** max(_SLOPE * dimension + _INTERCEPT, _LEAST_LOG_NOISE))
