"""Translates standard input through TF Serving's REST API. It needs only Python."""

import argparse
import itertools
import json
import sys
import urllib.error
import urllib.request

MAX_ROWS = 32  # An export takes any number. This keeps a request well within its timeout.


def translate(lines: list[str], address: str, model: str, timeout: float) -> list[dict]:
    """For each line, its `translation`, `score` and `truncated`."""
    request = urllib.request.Request(
        f"http://{address}/v1/models/{model}:predict",
        json.dumps({"signature_name": "serving_default", "instances": lines}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return json.load(response)["predictions"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:8501")
    parser.add_argument("--model", default="translator")
    parser.add_argument("--timeout", type=float, default=10, help="seconds to wait for a reply")
    arguments = parser.parse_args()
    lines = (line.rstrip(b"\r\n").decode(errors="replace") for line in sys.stdin.buffer)
    try:
        while batch := list(itertools.islice(lines, MAX_ROWS)):
            for row in translate(batch, arguments.address, arguments.model, arguments.timeout):
                sys.stdout.buffer.write(row["translation"].encode() + b"\n")
                if row["truncated"]:
                    print("Warning: a line or its translation was cut.", file=sys.stderr)
    except urllib.error.HTTPError as error:
        sys.exit(f"{arguments.address}: {error.code} {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"{arguments.address}: {error}")


if __name__ == "__main__":
    main()
