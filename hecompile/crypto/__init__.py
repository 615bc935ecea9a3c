"""Lattice cryptography. It knows no circuit, file or model.

`ring` computes on polynomials, `rlwe` encrypts them, and `ckks` encodes numbers as them:

    context = Context(Ring.of_bits(8192, [48, 40], [48]))
    secret = SecretKey(context)
    x = encrypt(secret, encode(values, 2.0**40, context.ring.degree))
    square = secret.switching_key(SizedKey(Key(SQUARE, 1), 2)).apply(x * x).rescaled()
    squares = decode(decrypt(secret, square).floats(), 2.0**80 / x.primes[-1])
"""
