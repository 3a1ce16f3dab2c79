"""Just enough of W&B's server, on loopback, for the real client to log one run and resume it, or to run a sweep."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw)
        if self.path.endswith("file_stream"):
            if self.server.stalls:
                return self.send_error(503)
            chunk = body.get("files", {}).get("wandb-history.jsonl", {"content": []})
            self.server.history += map(json.loads, chunk["content"])
        reply = json.dumps({"data": self.answer(body)} if self.path.endswith("graphql") else {}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def answer(self, body):
        query, variables, history = body["query"], body.get("variables") or {}, self.server.history
        project = {"id": "1", "name": "mtrobust", "entity": {"id": "1", "name": "team"}}
        if "upsertSweep" in query:
            self.server.sweep = variables["config"]
            self.server.trials = yaml.safe_load(self.server.sweep)["parameters"]["trial"]["values"]
            return {"upsertSweep": {"sweep": {"name": "grid", "project": project}, "configValidationWarnings": []}}
        if "SweepWithRuns" in query:
            return {"project": {"sweep": {"name": "grid", "config": self.server.sweep, "runs": {"edges": []}}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "1"}}}
        if "agentHeartbeat" in query:
            is_busy = bool(json.loads(variables["runState"]))
            return {"agentHeartbeat": {"commands": json.dumps([] if is_busy else [self.next_command()])}}
        if "upsertBucket" in query:
            self.server.run_ids.add(variables.get("name"))
            bucket = {"id": "1", "name": variables.get("name"), "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(history)}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "historyTail" in query:
            tail = json.dumps([json.dumps(row) for row in history[-1:]])
            counts = {"historyLineCount": len(history), "eventsLineCount": 0, "logLineCount": 0}
            state = {
                "historyTail": tail,
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            bucket = {"id": "1", "name": variables["name"], **counts, **state}
            return {"model": project | {"bucket": bucket if variables["name"] in self.server.run_ids else None}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user"}}

    def next_command(self):
        if not self.server.trials:
            return {"type": "exit"}
        trial, program = self.server.trials.pop(0), yaml.safe_load(self.server.sweep)["program"]
        return {"type": "run", "run_id": f"trial{trial}", "program": program, "args": {"trial": {"value": trial}}}

    def log_message(self, *_):
        pass


@contextmanager
def serving(stalls=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.run_ids, server.stalls = [], set(), stalls
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
