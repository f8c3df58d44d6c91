"""CometBFT's settings and genesis, which are written anew from the manifest at each start."""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path

from fednode.file_writing import make_folder, write_file
from fednode.replication.ordering.rosters import POWER, Roster, engine_id
from fednode.tlog.signing import SigningKey
from fednode.trust.addresses import Address
from fednode.trust.manifest import Replica

# In a replica's directory. It holds hashes and votes, and no field.
ENGINE = "engine"
LAST_VOTE = "data/last_vote.json"
CHAIN_STATE = "data/chain.json"
ABCI_SOCKET, RPC_SOCKET = "abci", "rpc"
# They are plaintext, so only this user may enter their folder.
SOCKETS = "sockets"

# A block's transactions are at most 1,024 hashes and one roster.
_BLOCK_BYTES = 2**20
_LAST_STEP = 3

CONSENSUS = {
    "create_empty_blocks": False,
    "timeout_commit": "0s",
    "timeout_propose": "500ms",
    "timeout_propose_delta": "250ms",
    "timeout_prevote": "200ms",
    "timeout_precommit": "200ms",
    "peer_gossip_sleep_duration": "2ms",
}
P2P = {
    "pex": False,
    "flush_throttle_timeout": "1ms",
    "allow_duplicate_ip": True,
    "addr_book_strict": False,
}

Settings = dict[str, dict[str, object]]


def peer_of(replica: Replica) -> str:
    return f"{engine_id(replica.engine_key)}@{replica.engine_address}"


def settings_for(sockets: Path, key_file: Path, listen: str) -> Settings:
    """It is told whom to dial while it runs."""
    return {
        "": {
            "proxy_app": f"unix://{sockets / ABCI_SOCKET}",
            "priv_validator_key_file": str(key_file),
            "node_key_file": str(key_file),
            "priv_validator_state_file": LAST_VOTE,
            "filter_peers": True,
            "log_level": "error",
        },
        # Only with `unsafe` does it serve `dial_peers`.
        "rpc": {"laddr": f"unix://{sockets / RPC_SOCKET}", "unsafe": True},
        "p2p": {**P2P, "laddr": f"tcp://{Address.parse(listen)}"},
        "mempool": {"broadcast": False, "cache_size": 0, "max_tx_bytes": 64},
        "consensus": {**CONSENSUS},
        "storage": {"discard_abci_responses": True},
        "tx_index": {"indexer": "null"},
    }


def write_settings(home: Path, settings: Settings, first: Roster) -> None:
    lines = []
    for table, values in settings.items():
        lines += [f"[{table}]"] if table else []
        lines += [
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()
        ]
    make_folder(home / "config", 0o700)
    write_file(home / "config/config.toml", "\n".join([*lines, ""]).encode())
    write_file(home / "config/genesis.json", json.dumps(_genesis(first)).encode())


def key_file_of(key: SigningKey) -> bytes:
    public = key.verifier.public
    private = {"type": "tendermint/PrivKeyEd25519", "value": _b64(key.seed + public)}
    described = {"address": engine_id(public).upper(), "pub_key": _public(public)}
    return json.dumps(described | {"priv_key": private}).encode()


def forbid_votes_through(home: Path, height: int) -> None:
    """For a new engine, and for one that has lost the record of its last vote."""
    last = {"round": 2**31 - 1, "step": _LAST_STEP} if height else {"round": 0, "step": 0}
    make_folder((home / LAST_VOTE).parent, 0o700)
    write_file(home / LAST_VOTE, json.dumps({"height": str(height), **last}).encode())


def _genesis(first: Roster) -> dict[str, object]:
    return {
        # No packet is given the first block's time.
        "genesis_time": "2020-01-01T00:00:00Z",
        "chain_id": f"fednode-{hashlib.sha256(b''.join(first)).hexdigest()[:40]}",
        "initial_height": "1",
        "consensus_params": {
            "block": {"max_bytes": str(_BLOCK_BYTES), "max_gas": "-1"},
            "evidence": {
                "max_age_num_blocks": "100000",
                "max_age_duration": str(2 * 86_400 * 10**9),
                "max_bytes": str(_BLOCK_BYTES // 8),
            },
            "validator": {"pub_key_types": ["ed25519"]},
        },
        "validators": [{"pub_key": _public(key), "power": str(POWER)} for key in first],
    }


def _public(key: bytes) -> dict[str, str]:
    return {"type": "tendermint/PubKeyEd25519", "value": _b64(key)}


def _b64(data: bytes) -> str:
    return base64.b64encode(data).decode()
