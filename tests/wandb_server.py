"""A W&B server on the loopback, which answers enough for the real `wandb` commands and keeps what they send."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product

import yaml

ENTITY, SWEEP = "team", "sweep"


@dataclass
class ReceivedRun:
    project: str | None = None
    sweep: str | None = None
    config: dict = field(default_factory=dict)
    history: dict = field(default_factory=dict)
    """This is the last value that was logged under each key."""
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None


class Refusal(Exception):
    """The arguments are an HTTP status and a message."""


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false"}
        self.runs, self.deleted = defaultdict(ReceivedRun), set()
        self.accepts_key = True
        self.sweep, self.sweep_project, self.points = {}, None, []

    def answer(self, query, variables):
        """Give the data for a GraphQL operation. What the clients can do without is left empty."""
        if not self.accepts_key:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "user is not logged in")
        answers = {
            "upsertSweep": self._create_sweep,
            "SweepWithRuns": self._describe_sweep,
            "createAgent": lambda _: {"createAgent": {"agent": {"id": "agent"}}},
            "agentHeartbeat": self._hand_out_point,
            "upsertBucket": self._update_run,
            "RunResumeStatus": lambda _: {"model": {"bucket": None}},
            "createRunFiles": lambda _: {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": []}},
            "createArtifact": lambda _: {"createArtifact": {"artifact": {"id": "artifact", "state": "COMMITTED"}}},
            "ArtifactType": lambda _: {"project": None},
            "viewer": lambda _: {"viewer": {"id": "user", "entity": ENTITY, "username": "user", "flags": "{}"}},
        }
        return next((answer(variables) for name, answer in answers.items() if re.search(rf"\b{name}\b", query)), {})

    def _create_sweep(self, variables):
        self.sweep, self.sweep_project = yaml.safe_load(variables["config"]), variables["projectName"]
        axes = {name: axis["values"] for name, axis in self.sweep["parameters"].items()}
        self.points = list(enumerate(dict(zip(axes, values, strict=True)) for values in product(*axes.values())))
        return {"upsertSweep": {"sweep": {"name": SWEEP, "project": _project(self.sweep_project)}}}

    def _describe_sweep(self, variables):
        return {"project": {"sweep": {"name": SWEEP, "config": yaml.safe_dump(self.sweep), "runs": {"edges": []}}}}

    def _hand_out_point(self, variables):
        if json.loads(variables["runState"]):
            commands = []
        elif self.points:
            number, point = self.points.pop(0)
            arguments = {name: {"value": value} for name, value in point.items()}
            program = self.sweep.get("program")
            commands = [{"type": "run", "run_id": f"point{number}", "program": program, "args": arguments}]
        else:
            commands = [{"type": "exit"}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def _update_run(self, variables):
        name = variables.get("name") or variables["id"]
        if name in self.deleted:
            raise Refusal(HTTPStatus.CONFLICT, f"run {name} was previously created and deleted; try a new run id")
        run = self.runs[name]
        run.project, run.sweep = variables.get("project") or run.project, variables.get("sweep") or run.sweep
        run.config |= {key: item["value"] for key, item in json.loads(variables.get("config") or "{}").items()}
        return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": _project(run.project)}}}

    def receive_stream(self, name, message):
        run, files = self.runs[name], message.get("files", {})
        for file, figures in {"wandb-history.jsonl": run.history, "wandb-summary.json": run.summary}.items():
            for line in files.get(file, {}).get("content", []):
                figures.update(json.loads(line))
        run.exit_code = message.get("exitcode", run.exit_code)


def _project(name):
    return {"id": name, "name": name, "entity": {"id": ENTITY, "name": ENTITY}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status, reply = self.rfile.read(int(self.headers["Content-Length"])), HTTPStatus.OK, {}
        if self.path == "/graphql":
            request = json.loads(body)
            try:
                reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
            except Refusal as refusal:
                status, reply = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        elif self.path.endswith("/file_stream"):
            self.server.receive_stream(self.path.split("/")[-2], json.loads(body))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        """Keep the tests' output free of requests."""
