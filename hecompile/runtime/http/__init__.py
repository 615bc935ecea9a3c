"""The server and its client over HTTP. docs/deployment.md lists the routes.

A server is a `service` that runs the routes of `app` over a `deployment`, which holds `versions`
and a `key_cache`. A client is a `connection`, with a `keyring` and a `channel` to the server.
"""
