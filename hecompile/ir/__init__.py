"""The graph that every pass and back end works on."""
