"""What a deployed client or server needs. Imports neither the compiler nor onnx.

`Program`, `Client` and `Server` lie here. Below are the client's clear steps (`interface`), users'
files (`io`), hecompile's own (`formats`), the adapter of each scheme (`schemes`), and the two ways
to reach other machines (`http`, `cluster`).
"""
