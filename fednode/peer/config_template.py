"""The fednode.toml that `fednode init` writes, with a place for each setting outside a table."""

WEB_TABLE = "[web]\n"
WEB_OFF = '# [web]\n# listen = "127.0.0.1:7443"\n'

TEMPLATE = """\
# The settings of one fednode peer, read when it starts. FEDNODE_<KEY> variables override them.

# The lineages that this peer owns, and the hash of its refs. Neither can change.
prefix = {prefix}
hash = {hash}

# Where it listens for other peers (mutual TLS), and for agents and auditors (TLS and a token).
# Others dial the addresses in the manifest. To move, edit identity.json too, and draft the
# manifest's next version from it.
listen = {listen}
api = {api}

# The store's URL. Empty means SQLite, in this directory.
store = {store}

# With PostgreSQL: seconds of this peer's silence after which a standby may take over.
takeover_after = {takeover_after}

# Seconds between anchors, while the log grows.
anchor_every = {anchor_every}

# Seconds between rounds of gossip.
gossip_every = {gossip_every}

# Seconds that a commit waits for the owner of a foreign parent.
parent_deadline = {parent_deadline}

# Seconds after which a queued step that no worker has claimed is overdue.
claim_within = {claim_within}

# The credential that `fednode evaluator serve` wrote, as a path from this directory.
# Empty means that rules are evaluated in the peer's own process.
evaluator = {evaluator}

# Seconds that one rule waits for that evaluator, before the step is refused.
evaluator_deadline = {evaluator_deadline}

# The log of `fednode serve`: text or json, from the level debug, info, warning or error.
log_format = {log_format}
log_level = {log_level}

# The JSON API, over HTTPS with a token. Off without `listen`. If agents reach it at another
# address, give that as `url`. Token files name it, and keys/web.crt is made for its host.
{web}
# Signing in to the console through an OpenID Connect provider. Off without `issuer`.
# Only people who match an [[oidc.allow]] entry get in.
# [oidc]
# issuer = "https://login.bank.example"
# client_id = "fednode"
# client_secret_file = "oidc.secret"
# [[oidc.allow]]
# claim = "groups"
# value = "treasury"
# scope = "approver"

# Where large bodies go, and where `fednode compact` puts old ones: a folder, or s3://BUCKET/PREFIX.
# With SQLite the defaults are the folders `objects` and `cold`. With PostgreSQL there are none.
# [storage]
# objects = "s3://bank-evidence/objects"
# object_threshold = 262144
# cold = "s3://bank-evidence/cold"

# Where each anchor is published, with the log's tiles: directories, as paths from this one, and
# s3://BUCKET/PREFIX. S3 takes its key, region and endpoint from the AWS_* variables.
# [publish]
# to = ["public"]

# An RFC 3161 authority that dates each new anchor. It is sent only a hash.
# This needs the extra fednode[timestamps].
# [timestamps]
# authority = "https://tsa.example/timestamp"

# Witness logs outside the federation, by the C2SP protocol over HTTP. Off without `listen`.
# Their owners need witness_key from identity.json. List an origin twice to give it two keys.
# [witness]
# listen = "127.0.0.1:7480"
# [[witness.logs]]
# origin = "shop.example/_log/1"
# vkey = "shop.example/_log/1+<id>+<key>"

# The web port receives OpenTelemetry spans and log records. With `listen`, so does a gRPC port.
# Its exporters trust otlp.crt, which `serve` writes here.
# [otlp]
# listen = "127.0.0.1:4317"
# hold_seconds = 600

# Tell a service or a chat of steps that wait, their answers, forks, freezes and a lost quorum.
# `fednode webhook secret NAME` makes its secret. The format is standard, slack or mattermost.
# [[webhooks.to]]
# name = "treasury"
# url_file = "keys/treasury.url"
# format = "slack"

# Serve Prometheus metrics at /metrics, over plain HTTP with no token. Off without `listen`.
# [metrics]
# listen = "127.0.0.1:9464"

# What the API port and the JSON API hold at once, before it answers `overloaded`.
# [overload]
# connections = 4096
# calls = 1024
# request_bytes = 268435456
"""
