"""A model's inputs and outputs, and the client's clear steps around the circuit."""
