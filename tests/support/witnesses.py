"""Peers that serve as HTTP witnesses, and logs whose only witness is outside."""

from fednode.files import CONFIG
from fednode.peer.admin.manifest import check_join, create_manifest, sign_manifest
from fednode.peer.directory import IDENTITY, PeerDirectory
from fednode.tlog.keys import VerifierKey
from fednode.trust.manifest import OutsideWitness

OUTSIDER = "outsider.example"


def identity_of(path):
    return PeerDirectory.load(path).identity()


def follow(path, address, logs):
    """Has the peer at `path` witness `logs`, which are pairs of origin and vkey."""
    tables = [f'[[witness.logs]]\norigin = "{origin}"\nvkey = "{vkey}"\n' for origin, vkey in logs]
    with (path / CONFIG).open("a") as config:
        config.write(f'\n[witness]\nlisten = "{address}"\n' + "".join(tables))
    return f"http://{address}"


def rely_on(path, vkey, url):
    """Makes that witness the only one of the lone peer at `path`. Returns the manifest's path."""
    directory, manifest = PeerDirectory.load(path), path.parent / "witnessed.txt"
    create_manifest(
        manifest,
        [path / IDENTITY],
        outside_witnesses=[OutsideWitness(OUTSIDER, VerifierKey.parse(vkey), url)],
        witnesses={directory.config.prefix: [OUTSIDER]},
    )
    sign_manifest(directory, manifest)
    directory.install(check_join(directory, manifest.read_bytes()))
    return manifest
