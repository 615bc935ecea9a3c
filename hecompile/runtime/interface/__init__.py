"""A model's inputs and outputs, and what the client computes in the clear around the circuit.

Rows are matched to inputs (`columns`, `frames`, `conversion`), screened (`rows`, `rules`), and
encoded by the steps of the *head* (`head`, `documents`, `grid`). Decrypted values pass `decoding`
and the steps of the *tail* to become `results`. A new step goes in here, with a record in
`formats/schema`; a new format of file goes in `runtime.io`.
"""
