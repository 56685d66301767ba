"""A real MLflow server on loopback, and a door in front of it that a test can shut."""

import http.client
import http.server
import json
import socket
import threading
import urllib.parse
from dataclasses import dataclass

from tests.harness import ROOT, require

MLFLOW = ROOT / ".venv" / "mlflow-server" / "bin" / "mlflow"
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
API = "/api/2.0/mlflow/"


def ask(port, method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        answer = connection.getresponse()
        return answer.status, answer.read()
    finally:
        connection.close()


@dataclass
class Shown:
    """An MLflow run, as a user sees it."""

    id: str
    status: str
    tags: dict
    params: dict
    curves: dict


class Server:
    def __init__(self, project):
        require("test", "-x", str(MLFLOW))  # `make test` installs it
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        where = ("--host", "127.0.0.1", "--port", self.port, "--workers", 1)
        store = ("--backend-store-uri", f"sqlite:///{project.base}/mlflow.db")
        env = OFFLINE | {
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        project.spawn([MLFLOW, "server", *where, *store], env=env).until(self._answers, "serving")

    def _answers(self):
        try:
            return ask(self.port, "GET", "/health")[0] == 200
        except ConnectionError:
            return False

    def get(self, path, **query):
        return json.loads(ask(self.port, "GET", f"{API}{path}?{urllib.parse.urlencode(query)}")[1])

    def post(self, path, **body):
        status, answer = ask(self.port, "POST", API + path, json.dumps(body))
        assert status == 200, answer
        return json.loads(answer)

    def runs(self, experiment):
        """Each run that is not deleted, with its name."""
        found = self.get("experiments/get-by-name", experiment_name=experiment).get("experiment")
        if not found:
            return []
        runs = self.post("runs/search", experiment_ids=[found["experiment_id"]]).get("runs", [])
        return [(run["info"]["run_name"], self._shown(run)) for run in runs]

    def by_name(self, experiment):
        runs = self.runs(experiment)
        assert len(dict(runs)) == len(runs), f"a run is doubled: {[name for name, _ in runs]}"
        return dict(runs)

    def _shown(self, run):
        data, run_id, curves = run["data"], run["info"]["run_id"], {}
        for key in (metric["key"] for metric in data.get("metrics", [])):
            history = self.get(
                "metrics/get-history", run_id=run_id, metric_key=key, max_results=9999
            )
            curves[key] = sorted((int(each["step"]), each["value"]) for each in history["metrics"])
        tags, params = (
            {e["key"]: e["value"] for e in data.get(part, [])} for part in ("tags", "params")
        )
        return Shown(run_id, run["info"]["status"], tags, params, curves)


class Door:
    """Passes requests on while `mode` is `open`. When `down` it hangs up, and when `hanging` it never answers."""

    def __init__(self, server):
        self.mode, self.requests, self.turned_away = "open", [], 0
        self.loses_answer = lambda path, body: False
        self.forbidden = set()
        """The calls that the user lacks the permission for."""
        self._closing = threading.Event()
        door = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if door.mode != "open":
                    door.turned_away += 1
                    door._closing.wait(None if door.mode == "hanging" else 0)
                    return
                path = self.path.removeprefix(API).partition("?")[0]
                door.requests.append((path, body, self.headers.get("Authorization")))
                status, answer = 403, b"Permission denied"  # as from MLflow's basic-auth app
                if path not in door.forbidden:
                    status, answer = ask(server.port, self.command, self.path, body)
                if not door.loses_answer(path, body):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(answer)))
                    self.end_headers()
                    self.wfile.write(answer)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def bodies(self, path):
        return [body for each, body, _ in self.requests if each == path]

    @property
    def writes(self):
        reads = ("experiments/get-by-name", "runs/search", "metrics/get-history")
        return [path for path, _, _ in self.requests if path not in reads]

    def close(self):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()
