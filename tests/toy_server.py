"""Calls an export through a session, as TF Serving does."""

import functools

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions


def served(path):
    """Like a server, and unlike `Session.run`, it feeds whatever shape it is given."""
    # With a config of its own, it rewrites the graph even where conftest.py has turned that off.
    session = tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto())
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def

    @functools.cache
    def function(name):
        feed, fetch = (
            [tensors[key].name for key in sorted(tensors)]
            for tensors in (signatures[name].inputs, signatures[name].outputs)
        )
        return session._make_callable_from_options(CallableOptions(feed=feed, fetch=fetch))

    def call(name="serving_default", **inputs):
        outputs = function(name)(*(np.asarray(inputs[x]) for x in sorted(signatures[name].inputs)))
        return dict(zip(sorted(signatures[name].outputs), outputs, strict=True))

    return call
