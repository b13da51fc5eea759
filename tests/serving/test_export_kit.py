import contextlib
import http.server
import io
import json
import re
import runpy
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from live_server import verdict
from model_server import PROTOCOLS, Reply, Request, Server, command
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig
from toy import toy_pairs

from ss_keras.serving import saved_model
from ss_keras.serving.admission import MAX_WAITING
from ss_keras.serving.row_parts import MAX_ROWS

ROOT = Path(__file__).parents[2]
KIT = ROOT / "export"
STORED_EXPORTS = sorted(x.parents[1] for x in ROOT.glob("tests/stored/**/saved_model.pb"))
LINES = [source for source, _ in toy_pairs(40, seed=2)] + ["", "fünf \N{DOG}"]


def model_config():
    config = text_format.Parse((KIT / "models.config").read_text(), ModelServerConfig())
    (model,) = config.model_config_list.config
    return model


def test_the_configs_agree_with_each_other():
    model, compose = model_config(), (KIT / "compose.yaml").read_text()
    assert model.model_platform == "tensorflow"
    assert f"target: {model.base_path}\n" in compose
    flags = dict(flag.split("=") for flag in command()[1:])
    assert not [flag for flag in flags if "batching" in flag]
    # The export can refuse only the requests that have a thread.
    assert flags["--grpc_max_threads"] == flags["--rest_api_num_threads"]
    assert int(flags["--rest_api_num_threads"]) >= 2 * (3 * MAX_ROWS + MAX_WAITING)
    assert int(flags["--rest_api_timeout_in_ms"]) > 180_000  # the largest request's time
    *copied, folder = re.search("COPY (.*)", (KIT / "Dockerfile").read_text())[1].split()
    assert [flags["--model_config_file"]] == [folder + name for name in copied]
    assert re.findall(r':(\d+)"', compose) == [flags["--port"], flags["--rest_api_port"]]


@pytest.fixture(scope="module")
def loaded(exported):
    return saved_model.load(str(exported))


class FakeServer(prediction_service_pb2_grpc.PredictionServiceServicer):
    """Answers from an export, by TF Serving's rules. The model `stalled` waits for `release`."""

    def __init__(self, loaded):
        self.loaded, self.release = loaded, threading.Event()

    def predict(self, model, signature, **inputs):
        if model == "stalled":
            self.release.wait()
        if model != model_config().name:
            raise LookupError(f"Servable not found: {model}")
        return self.loaded.signatures[signature](**{k: tf.constant(x) for k, x in inputs.items()})

    def Predict(self, request, context):
        inputs = {name: tf.make_ndarray(x) for name, x in request.inputs.items()}
        spec = request.model_spec
        try:
            outputs = self.predict(spec.name, spec.signature_name, **inputs)
        except LookupError as error:
            context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        return predict_pb2.PredictResponse(
            outputs={name: tf.make_tensor_proto(x) for name, x in outputs.items()}
        )

    def post(self, path, body):
        model = re.fullmatch("/v1/models/(.+):predict", path)[1]
        try:
            outputs = self.predict(model, body["signature_name"], text=body["instances"])
        except LookupError as error:
            return 404, {"error": str(error)}
        rows = zip(*(x.numpy().tolist() for x in outputs.values()), strict=True)
        return 200, {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}


@pytest.fixture(scope="module")
def ports(loaded):
    fake = FakeServer(loaded)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = fake.post(self.path, body)
            with contextlib.suppress(ConnectionError):  # the client may have given up
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply, default=bytes.decode).encode())

    rest = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=rest.serve_forever, daemon=True).start()
    rpc = grpc.server(ThreadPoolExecutor(4))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(fake, rpc)
    rpc_port = rpc.add_insecure_port("127.0.0.1:0")
    rpc.start()
    yield {"rest": rest.server_port, "grpc": rpc_port}
    fake.release.set()
    rpc.stop(None)
    rest.shutdown()
    rest.server_close()


@pytest.fixture
def run_client(monkeypatch, capsys):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")

    def run(kind, port, *options):
        script = str(KIT / "clients" / f"{kind}_client.py")
        monkeypatch.setattr(sys, "argv", [script, f"--address=127.0.0.1:{port}", *options])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(LINES).encode())))
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("kind", ["rest", "grpc"])
def test_a_client_translates_more_lines_than_it_sends_at_once(run_client, ports, trained, kind):
    assert run_client(kind, ports[kind], "--timeout=120") == trained.translate(LINES)


@pytest.mark.parametrize("kind", ["rest", "grpc"])
def test_a_client_reports_a_refusal_and_gives_up_at_its_deadline(run_client, ports, kind):
    with pytest.raises(SystemExit, match="Servable not found: other"):
        run_client(kind, ports[kind], "--model=other")
    with pytest.raises(SystemExit, match=r"timed out|DEADLINE_EXCEEDED"):
        run_client(kind, ports[kind], "--model=stalled", "--timeout=0.1")


needs_server = pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on the PATH"
)


@needs_server
def test_the_clients_against_tensorflow_model_server(run_client, trained, base):
    with Server(base) as server:
        for kind, port in server.ports.items():
            assert run_client(kind, port, "--timeout=120") == trained.translate(LINES)


@needs_server
@pytest.mark.parametrize("path", STORED_EXPORTS, ids=lambda x: "/".join(x.parts[-3:]))
def test_tensorflow_model_server_warms_up_a_stored_export(path):
    with Server(path) as server:
        assert b"serving_default" in server.http("GET", "/metadata", None, 60)[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_the_benchmark_finds_no_difference_between_threads_unless_there_is_one(loaded):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "serving.py"))
    pairs = [(source.encode(), target.encode()) for source, target in toy_pairs(20)]
    requests = benchmark["make_requests"](pairs, 30, seed=0)
    report = benchmark["measure"](dict(loaded.signatures), requests, 90, threads=8)
    assert (report["errors"], report["differences"]) == (0, 0)

    def unsteady(**inputs):
        return {"score": tf.random.uniform([1])}

    report = benchmark["measure"](dict.fromkeys(loaded.signatures, unsteady), requests, 30, 8)
    assert report["differences"] > 0


@pytest.mark.parametrize("kind", PROTOCOLS)
def test_the_live_benchmark_tells_a_wrong_reply_from_a_right_one(kind):
    expected = {"translation": np.array([b"one"], object), "score": np.float32([-0.5])}
    request = Request("greedy", {"text": np.array([b"eins"], object)})

    def reply(translation, score, status="OK"):
        row = {"translation": translation, "score": score}
        outputs = {name: tf.make_tensor_proto([x]) for name, x in row.items()}
        bodies = {
            "rest": json.dumps({"predictions": [row]}).encode(),
            "grpc": predict_pb2.PredictResponse(outputs=outputs).SerializeToString(),
        }
        return Reply(kind, status, bodies[kind], 0, 0)

    assert verdict(request, reply("one", -0.5), expected) == "same"
    wrong = [reply("two", -0.5), reply("one", -0.501), reply("", 0.0, "INVALID_ARGUMENT")]
    assert all(verdict(request, x, expected).startswith("failed") for x in wrong)
    assert verdict(request, reply("one", -0.5), None).startswith("failed")
