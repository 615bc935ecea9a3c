"""Computation between two honest but curious parties, with no dealer and no third party.

Each makes a `party.Party` on its end of a `channel.Channel`. Both then call the same functions of
`arithmetic`, `comparison`, `tables` and `linear` in the same order, each on its own shares.

A number is shared as two uint64 that add up to it modulo `2**bits`; a share's higher bits mean
nothing. A bit is shared as two uint8, each 0 or 1, whose exclusive or it is. The length of every
message follows from shapes and widths alone.
"""
