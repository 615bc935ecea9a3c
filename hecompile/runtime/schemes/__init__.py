"""One adapter for each encryption scheme, between its circuits and `Client` and `Server`."""
