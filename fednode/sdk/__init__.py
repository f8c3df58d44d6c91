"""The client: `connect`, runs and steps.

An agent pays for every import at its start. So manifests, bundles, policies and topologies are
imported inside the calls that need them, and the server only by `open`.
"""
