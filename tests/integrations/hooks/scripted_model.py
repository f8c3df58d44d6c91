"""A model that makes the calls it was given, in the dialects of Anthropic, OpenAI and Google."""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CUE = re.compile(r"PLAY-[a-z]+")


class ScriptedModel(ThreadingHTTPServer):
    """The newest `PLAY-name` in a user's message picks a script, which yields (tool, input)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts, self.requests, self.ids = {}, [], itertools.count()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_call(self, request):
        if not request.get("tools"):
            return None  # A request for a title or a summary.
        self.requests.append(request)
        messages = request.get("messages") or request.get("input") or request.get("contents")
        said = [text for one in messages if one.get("role") != "assistant" for text in _texts(one)]
        cues = CUE.findall(" ".join(said))
        return next(self.scripts[cues[-1]], None) if cues else None


def _texts(message):
    content = message.get("content") or message.get("parts") or []
    return [content] if isinstance(content, str) else [one.get("text", "") for one in content]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        dialects = {"/messages": anthropic, "/responses": openai, ":streamGenerateContent": google}
        path = self.path.partition("?")[0]
        dialect = next((one for end, one in dialects.items() if path.endswith(end)), None)
        if dialect is None:
            self.send_error(404)
            return
        events = dialect(self.server.next_call(request), f"call_{next(self.server.ids)}")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


def anthropic(call, call_id):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    if call:
        block = {"type": "tool_use", "id": call_id, "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{call_id}", "role": "assistant", "content": [], "usage": usage}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {"type": "message_start", "message": {"type": "message", "model": "scripted", **message}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def openai(call, call_id):
    text = [{"type": "output_text", "text": "Done."}]
    item = {"type": "message", "role": "assistant", "content": text}
    if call:
        namespace, _, name = call[0].rpartition(".")
        item = {"type": "function_call", "call_id": call_id, "name": name}
        item |= {"arguments": json.dumps(call[1]), "namespace": namespace or None}
    return [
        {"type": "response.created", "response": {"id": call_id}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": call_id}},
    ]


def google(call, _call_id):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": "Done."}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]
