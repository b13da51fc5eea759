"""Starts `ss-keras` without waiting for TensorFlow, and loads it quietly once it is needed."""

import importlib.util
import logging
import os
import sys
import time
from typing import Any


def main() -> None:
    began = time.monotonic()
    # `import ss_keras` loads Keras, to register the model. Its modules can be imported before that.
    spec: Any = importlib.util.find_spec("ss_keras")
    package = sys.modules["ss_keras"] = importlib.util.module_from_spec(spec)

    def load_tensorflow() -> None:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
            spec.loader.exec_module(package)
            return
        # Some of TensorFlow's libraries write to the descriptor before they read that variable.
        stderr = os.dup(2)
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        try:
            spec.loader.exec_module(package)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)

    from ss_keras import cli

    cli.main(load_tensorflow=load_tensorflow, began=began)


if __name__ == "__main__":
    main()
