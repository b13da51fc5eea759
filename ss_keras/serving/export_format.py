"""The files of an export, and the cause that an error gives when one is read."""

import re

import tensorflow as tf

# Version 2 added the `kind`.
FORMAT_VERSION = 2
GRAPH = "saved_model.pb"
WEIGHTS = "variables/variables"
MANIFEST = "assets.extra/ss_keras_manifest.json"
WARM_UP = "assets.extra/tf_serving_warmup_requests"


def reason(error: BaseException) -> str:
    """One line of an error's text, without the names of TensorFlow's functions and nodes."""
    # A session wraps the cause in an account of where in the graph it arose.
    while isinstance(error, tf.errors.OpError) and type(error.__context__) is type(error):
        error = error.__context__
    text = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", str(error))
    return text.strip().partition("\n")[0].strip()
