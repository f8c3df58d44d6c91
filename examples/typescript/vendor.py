"""The vendor's agent. It is sent a delegation's ref, and answers with its reply's."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import fednode


def screen(vendor: fednode.Peer, ref: str) -> str:
    with vendor.accept(ref, actor="screener") as job:
        with job.step("tool", "lookup", fields=job.request.fields) as lookup:
            lookup.output(hits=0)
        print(f"vendor: looked up {job.request.fields['payee']}", flush=True)
        return job.reply(verdict="clear").ref


def server_for(vendor: fednode.Peer) -> HTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            reply = screen(vendor, self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(reply.encode())

    return HTTPServer(("127.0.0.1", 0), Handler)
