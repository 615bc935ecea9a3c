"""The primitives that operators are lowered to. Nothing here knows an ONNX node.

`tensor` is the value that a lowering takes and returns, and `graph_builder` collects the nodes
behind it. `algebra`, `pointwise`, `softmax`, `ranking` and `tables` compute with tensors. `head`
and `tail` ask the client for steps before encrypting and after decrypting. A primitive that several
operators share goes here.
"""
