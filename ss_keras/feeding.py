"""What the cell feeds, in place of the true token, where a flag is set."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ss_keras.configurable import Configurable, register
from ss_keras.errors import InputError, check_number
from ss_keras.scalars import plain

__all__ = ["Argmax", "Feed", "Mixture", "RandomToken", "Sample", "WordDropout"]

Embed = Callable[[tf.Tensor], tf.Tensor]
Fed = tuple[tf.Tensor, tf.Tensor]


class Feed(Configurable):
    """The base class. A subclass defines `__call__`, and `get_config` if it takes arguments.

    Attributes:
        has_gradient: Set it to let gradients flow back through `probabilities`.
    """

    has_gradient = False

    def __call__(self, probabilities: tf.Tensor, embed: Embed, draws: tf.Tensor) -> Fed:
        """Returns the embeddings to feed, `[batch, width]`, and the int32 ids they stand for.

        Args:
            probabilities: The previous softmax, float32 `[batch, vocabulary]`. At the first step
                it is all zeros: the result is then unused, but has to be finite.
            embed: Takes ids `[batch]`, or float weights `[batch, vocabulary]` for a mixture.
            draws: One uniform number in [0, 1) for each row.
        """
        raise NotImplementedError


def _argmax(probabilities: tf.Tensor) -> tf.Tensor:
    """On a CPU, XLA runs two maxima much faster than one argmax."""
    size = probabilities.shape[-1]
    is_best = probabilities >= tf.reduce_max(probabilities, -1, keepdims=True)
    from_end = tf.where(is_best, tf.range(size - 1, -1, -1, tf.float32), 0.0)
    return size - 1 - tf.cast(tf.reduce_max(from_end, -1), tf.int32)


def _temper(probabilities: tf.Tensor, temperature: float) -> tf.Tensor:
    if temperature == 1:
        return probabilities
    return tf.nn.softmax(tf.math.log(tf.maximum(probabilities, 1e-30)) / temperature)


@register
class Argmax(Feed):
    """The most probable token: the plain algorithm."""

    def __call__(self, probabilities: tf.Tensor, embed: Embed, draws: tf.Tensor) -> Fed:
        tokens = _argmax(probabilities)
        return embed(tokens), tokens


@register
class Sample(Feed):
    """A token drawn from the softmax.

    Args:
        temperature: Below 1 it favours the likely tokens, and above 1 the unlikely ones.
        top_k: Draws among this many of the most probable tokens. By default, among all.
    """

    def __init__(self, temperature: float = 1.0, top_k: int | None = None) -> None:
        temperature, top_k = plain(temperature, top_k)
        check_number("temperature", temperature, 0.01)
        if top_k is not None:
            check_number("top_k", top_k, 1, whole=True)
        self.temperature, self.top_k = temperature, top_k

    def __call__(self, probabilities: tf.Tensor, embed: Embed, draws: tf.Tensor) -> Fed:
        ids = None
        if self.top_k and self.top_k < probabilities.shape[-1]:
            probabilities, ids = tf.math.top_k(probabilities, self.top_k)
        totals = tf.cumsum(_temper(probabilities, self.temperature), -1)
        passed = totals[:, :-1] <= draws[:, None] * totals[:, -1:]
        tokens = tf.reduce_sum(tf.cast(passed, tf.int32), -1)
        tokens = tokens if ids is None else tf.gather(ids, tokens, batch_dims=1)
        return embed(tokens), tokens

    def get_config(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k}


@register
class Mixture(Feed):
    """The embeddings' mean under the softmax, with gradients through it.

    Args:
        temperature: Below 1, the mixture comes nearer to the argmax.
    """

    has_gradient = True

    def __init__(self, temperature: float = 1.0) -> None:
        (temperature,) = plain(temperature)
        check_number("temperature", temperature, 0.01)
        self.temperature = temperature

    def __call__(self, probabilities: tf.Tensor, embed: Embed, draws: tf.Tensor) -> Fed:
        return embed(_temper(probabilities, self.temperature)), _argmax(probabilities)

    def get_config(self) -> dict[str, Any]:
        return {"temperature": self.temperature}


@register
class RandomToken(Feed):
    """A control: any id of the vocabulary, each as likely as another."""

    def __call__(self, probabilities: tf.Tensor, embed: Embed, draws: tf.Tensor) -> Fed:
        size = probabilities.shape[-1]
        tokens = tf.minimum(tf.cast(draws * size, tf.int32), size - 1)
        return embed(tokens), tokens


@register
class WordDropout(Feed):
    """A control: an embedding of zeros."""

    def __call__(self, probabilities: tf.Tensor, embed: Embed, draws: tf.Tensor) -> Fed:
        tokens = tf.zeros_like(draws, tf.int32)
        return 0 * embed(tokens), tokens


def is_ours(feed: Feed) -> bool:
    """Whether it is known to hold no weight and to draw nothing, so that it can be run again."""
    return type(feed).__module__ == __name__


def checked(feed: Feed | None) -> Feed:
    """A `feed` argument, or its default."""
    if not isinstance(feed, Feed | None):
        raise InputError(
            f"`feed` must be a Feed, such as ss_keras.feeding.Sample(). Received: {feed!r}"
        )
    return Argmax() if feed is None else feed
