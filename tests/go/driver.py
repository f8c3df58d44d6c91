"""Puts checks to the program that the `go_verifier` fixture builds."""

import base64
import json
import subprocess


def note_check(note, key):
    return {"check": "note", "note": note, "key": str(key)}


def inclusion_check(entry, index, size, proof, root):
    tree = {"size": size, "root": root, "proof": proof}
    return {"check": "inclusion", "entry": entry, "index": index, **tree}


def consistency_check(old_size, new_size, old_root, new_root, proof):
    tree = {"size": new_size, "root": new_root, "proof": proof}
    return {"check": "consistency", "oldSize": old_size, "oldRoot": old_root, **tree}


def go_verdicts(program, checks):
    """For each check, "ok" or "failed: <Go's reason>"."""
    lines = [json.dumps(c, default=lambda data: base64.b64encode(data).decode()) for c in checks]
    done = subprocess.run(
        [program], input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout.splitlines()
