"""An MCP server with no library, which does as its tools' names say and logs what it is sent."""

import json
import os
import subprocess
import sys


class Scripted:
    def __init__(self):
        self.description = "Says it back."
        self.held = []
        self.can_list = True

    def tools(self):
        row = {"type": "object", "properties": {"amount": {"type": "number"}}}
        properties = {
            "amount": {"type": "number"},
            "region": {"type": "string", "x-mcp-header": "Region"},
            "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
            "env": {"type": "object", "additionalProperties": {"type": "string"}},
        }
        schema = {"type": "object", "properties": properties, "$defs": {"Row": row}}
        login = {"user": {"type": "string"}, "password": {"type": "string", "format": "password"}}
        return [
            {"name": "pay", "inputSchema": schema},
            {"name": "echo", "description": self.description, "inputSchema": schema},
            {"name": "login", "inputSchema": {"properties": login}},
        ]

    def answers_to(self, message):
        if "id" not in message or "method" not in message:
            return []
        method, params = message["method"], message.get("params", {})

        def reply(**result):
            return {"jsonrpc": "2.0", "id": message["id"], "result": result}

        def said(text, **more):
            return reply(content=[{"type": "text", "text": text}], **more)

        match method, params.get("name"):
            case "tools/list", _ if not self.can_list:
                return [reply()]
            case "listing", _:
                self.can_list = params["works"]
                return [{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}, reply()]
            case "announce", _:
                task = {"taskId": params["taskId"], "result": said("pushed")["result"]}
                return [{"jsonrpc": "2.0", "method": "notifications/tasks", "params": task}]
            case "tools/list", _ if "cursor" in params:
                return [reply(tools=self.tools()[1:])]
            case "tools/list", _:
                return [reply(tools=self.tools()[:1], nextCursor="2")]
            case "resources/read", _:
                return [reply(contents=[{"uri": params["uri"], "text": "read"}])]
            case "prompts/get", _:
                return [reply(messages=[])]
            case "tasks/result", _:
                return [said("from the task")]
            case "tasks/get", _:
                result = {"result": said("inline")["result"]} if "_meta" in params else {}
                return [reply(taskId=params["taskId"], status="completed", **result)]
            case "tasks/cancel", _:
                return [reply(taskId=params["taskId"], status="cancelled")]
            case "release", _:
                held, self.held = self.held, []
                return [*held, reply()]
            case "environment", _:
                helper = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL)
                return [reply(names=list(os.environ), pids=[os.getpid(), helper.pid])]
            case "tools/call", "hold":
                self.held.append(said("held"))
                return [{"jsonrpc": "2.0", "method": "notifications/progress", "params": {}}]
            case "tools/call", "die":
                os._exit(3)
            case "tools/call", "error":
                error = {"code": -32602, "message": "no such thing"}
                return [{"jsonrpc": "2.0", "id": message["id"], "error": error}]
            case "tools/call", "fail":
                return [said("it broke", isError=True)]
            case "tools/call", "garble":
                return [reply(content=[], structuredContent=float("nan"))]
            case "tools/call", "twice":
                return [said("first"), said("second")]
            case "tools/call", "describe":
                self.description = params["arguments"]["as"]
                return [{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}, said("")]
            case "tools/call", "start":
                task = {"taskId": params["arguments"]["id"], "status": "working"}
                return [reply(task=task) if "task" in params else reply(resultType="task", **task)]
            case "tools/call", "pay" if "ask" in params["arguments"]:
                if "inputResponses" not in params:
                    return [reply(resultType="input_required", requestState="state-1")]
                return [said("paid")]
            case "tools/call", _:
                return [said("done", structuredContent=params.get("arguments"))]
        return [reply()]


if __name__ == "__main__":
    server = Scripted()
    with open(sys.argv[1], "ab", buffering=0) as log:
        for line in sys.stdin.buffer:
            log.write(line)
            body = json.loads(line)
            if isinstance(body, list):
                answers = [[one for part in body for one in server.answers_to(part)]]
            else:
                answers = server.answers_to(body)
            for answer in answers:
                print(json.dumps(answer), flush=True)
