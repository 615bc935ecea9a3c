"""The server and its client over HTTP. docs/deployment.md lists the routes."""
