"""All that concerns an ONNX model as a whole, rather than one operator.

In order of use: `loading`, `dictionaries`, `specializing`, `batching`, `walk` (with `ordering`,
`control_flow` and `definitions`), then `outputs` or `refusals`. `reference` runs the original model
for comparison, through `sessions`.
"""
