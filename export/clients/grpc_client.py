"""Translates standard input through TF Serving's gRPC API. It needs tensorflow-serving-api."""

import argparse
import itertools
import sys

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

MAX_ROWS = 32  # An export takes any number. This keeps a request well within its timeout.


def translate(lines: list[bytes], channel: grpc.Channel, model: str, timeout: float) -> list[dict]:
    """For each line, its `translation`, `score` and `truncated`."""
    request = predict_pb2.PredictRequest()
    request.model_spec.name = model
    request.model_spec.signature_name = "serving_default"
    request.inputs["text"].CopyFrom(tf.make_tensor_proto(lines, tf.string))
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    outputs = stub.Predict(request, timeout=timeout).outputs
    columns = (tf.make_ndarray(outputs[name]) for name in ("translation", "score", "truncated"))
    return [
        {"translation": text.decode(), "score": float(score), "truncated": bool(truncated)}
        for text, score, truncated in zip(*columns, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:8500")
    parser.add_argument("--model", default="translator")
    parser.add_argument("--timeout", type=float, default=10, help="each request's deadline")
    arguments = parser.parse_args()
    lines = (line.rstrip(b"\r\n") for line in sys.stdin.buffer)
    try:
        with grpc.insecure_channel(arguments.address) as channel:
            while batch := list(itertools.islice(lines, MAX_ROWS)):
                for row in translate(batch, channel, arguments.model, arguments.timeout):
                    sys.stdout.buffer.write(row["translation"].encode() + b"\n")
                    if row["truncated"]:
                        print("Warning: a line or its translation was cut.", file=sys.stderr)
    except grpc.RpcError as error:
        sys.exit(f"{arguments.address}: {error.code().name} {error.details()}")


if __name__ == "__main__":
    main()
