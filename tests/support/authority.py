"""A timestamp authority: `openssl ts -reply`, with its own root, behind a loopback HTTP server."""

import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from asn1crypto import cms, tsp

P256 = "ec -pkeyopt ec_paramgen_curve:P-256"

_CONFIG = """
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
[stamping]
extendedKeyUsage = critical, timeStamping
[lax]
extendedKeyUsage = timeStamping
[mail]
extendedKeyUsage = critical, emailProtection
[tsa]
default_tsa = service
[service]
serial = serial
signer_cert = stamping.pem
signer_key = stamping.key
certs = middle.pem
signer_digest = sha256
ess_cert_id_alg = sha256
default_policy = 1.2.3.4
digests = sha256
accuracy = secs:2
"""


class Authority:
    def __init__(self, folder, name="one"):
        if shutil.which("openssl") is None:
            pytest.skip("needs openssl")
        self.folder, self.name = folder, name
        self.root = folder / "root.pem"
        # A test replaces this to have the server misbehave.
        self.answer = lambda query: (200, self.reply(query))
        (folder / "tsa.cnf").write_text(_CONFIG)
        self.certify("root", "ca")
        self.certify("middle", "ca", "root")
        self.certify("stamping", "stamping", "middle")

    def openssl(self, command, stdin=b""):
        arguments = ["openssl", *command.split()]
        done = subprocess.run(arguments, cwd=self.folder, input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def certify(self, name, profile, issuer=None, options="", key=P256):
        signer = f"-CA {issuer}.pem -CAkey {issuer}.key" if issuer else ""
        self.openssl(
            f"req -x509 -config tsa.cnf -extensions {profile} -subj /CN={self.name}-{name} -nodes "
            f"-newkey {key} -keyout {name}.key -out {name}.pem "
            f"{signer} {options}"
        )

    def configure(self, **settings):
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        (self.folder / "tsa.cnf").write_text(_CONFIG + lines)

    def reply(self, query):
        return self.openssl("ts -reply -config tsa.cnf -queryfile /dev/stdin", query)

    def stamp(self, text, options="-sha256 -cert"):
        return self.reply(self.openssl(f"ts -query -config tsa.cnf {options}", text))

    def resign(self, answer, name, options=""):
        """An answer's content, signed in a way that `openssl ts` does not offer."""
        token = tsp.TimeStampResp.load(answer)["time_stamp_token"].dump()
        content = self.openssl("cms -verify -noverify -binary -inform DER", token)
        signed = self.openssl(
            f"cms -sign -cades -binary -nodetach -outform DER -signer {name}.pem -inkey {name}.key "
            f"-econtent_type 1.2.840.113549.1.9.16.1.4 -nosmimecap {options}",
            content,
        )
        token = cms.ContentInfo.load(signed)
        return tsp.TimeStampResp({"status": {"status": 0}, "time_stamp_token": token}).dump()

    @contextmanager
    def serving(self):
        """Yields the URL."""
        authority = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                status, body = authority.answer(
                    self.rfile.read(int(self.headers["Content-Length"]))
                )
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/"
            finally:
                server.shutdown()
