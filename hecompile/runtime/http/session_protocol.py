"""What both ends of a hybrid program's WebSocket agree on.

A socket serves one version. The two sides first set up their oblivious transfers. Then, for each
chunk, the client sends a `REQUEST` and both run the circuit.
"""

import struct

SESSION_ROUTE = "/v1/session/{version}"
REQUEST = struct.Struct("<I?")
"""The number of rows, and whether to refuse them if a newer version has been loaded."""
REPLACED = "the session's version has been replaced"
BUSY = "the server is busy; try again"
"""Two of the reasons with which the server closes a socket."""
