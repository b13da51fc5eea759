"""The base of the models that make their own batches, answer requests and are exported."""

import contextlib
import dataclasses
import os
from typing import Any, ClassVar, Self

import keras
import tensorflow as tf

from ss_keras.errors import MAX_WAIT, InputError, check_choice, check_version
from ss_keras.flags import SamplingFlags
from ss_keras.ops import tensors
from ss_keras.serving import saved_model
from ss_keras.serving.inference import Inference
from ss_keras.serving.queues import Queues
from ss_keras.training import batches, freezing, metadata
from ss_keras.training.model import FeedbackModel


class ServedModel(FeedbackModel):
    """A subclass has `options`, and defines `make_signatures`, `diagnosis` and `from_parts`.

    Attributes:
        format_version: That of its config.
        options: A dataclass of its settings, which are saved with it.
        seed: Fixes its first weights, the order of its data, dropout and the flags.
        inference: Its traced graphs, for inference.
    """

    format_version: ClassVar[int]
    options: Any

    def __init__(self, sampling_flags: SamplingFlags, **kwargs: Any) -> None:
        super().__init__(sampling_flags, **kwargs)
        self.seed, self.inference = sampling_flags.seed, Inference(self)

    def make_signatures(self) -> saved_model.Signatures:
        """What the model exports, with the options of `export`. Nothing is traced yet."""
        raise NotImplementedError

    def diagnosis(self, data: Any, max_count: int) -> dict[str, Any]:
        """What `ss_keras.diagnose` gives, from at most `max_count` examples of `data`."""
        raise InputError(f"A {type(self).__name__} has no diagnosis.")

    def as_dataset(self, source: batches.Source, data: Any, **asked: Any) -> tf.data.Dataset:
        """For `make_dataset`. `data` has a length and a `summary`, and `asked` has `shuffle`."""
        seed = self.seed if asked["shuffle"] else None
        dataset = batches.as_dataset(source, seed, self.pass_number)
        identity = {"the training data": data.summary, **asked}
        return metadata.attach(dataset, metadata.DatasetMetadata(data, len(data), identity))

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`, on batches from `make_dataset`."""
        self.check_batches(x)
        return super().evaluate(x, *args, **kwargs)

    def check_weights(self) -> None:
        if not tensors.all_finite(self.weights):
            raise InputError("Some of the model's weights are NaN or infinite. Train it again.")

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        *,
        max_wait: float = MAX_WAIT,
        batch_requests: bool = False,
        **options: Any,
    ) -> None:
        """Writes a SavedModel for TF Serving, with the model's signatures.

        It is written aside and verified, and only then replaces an export at `filepath`. To put
        one where a server is watching, use `ss_keras.publish`.

        Args:
            filepath: The folder to write.
            format: Only `"tf_saved_model"`: the others cannot hold a tokenizer or a queue.
            verbose: Prints where it was written.
            max_wait: As in `ss_keras.publish`.
            batch_requests: As in `ss_keras.publish`.
            **options: Those of `ss_keras.publish` that suit the model, such as `beam_size`.
        """
        check_choice("format", format, ["tf_saved_model"])
        queues = Queues(max_wait, batch_requests)
        saved_model.write(saved_model.signatures_of(self, options), filepath, queues)
        if verbose:
            print(f"Saved the export at {filepath}")

    def get_config(self) -> dict[str, Any]:
        """A subclass adds its parts, such as a tokenizer."""
        return {
            "format_version": self.format_version,
            "name": self.name,
            "trainable": self.trainable,
            "frozen": freezing.frozen_parts(self),
            "dtype": self.dtype_policy.name,
            "seed": self.seed,
            **dataclasses.asdict(self.options),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        version = config.pop("format_version", None)
        check_version("The model", version, cls.format_version)
        frozen = config.pop("frozen", None)
        scope = keras.saving.custom_object_scope(custom_objects)
        with scope if custom_objects else contextlib.nullcontext():  # It hides `load_model`'s.
            model = cls.from_parts(config, version)
        if frozen is not None:
            freezing.freeze_only(model, frozen)
        return model

    @classmethod
    def from_parts(cls, config: dict[str, Any], version: int) -> Self:
        """The model of a stored `config`, of today's `version` or of an earlier one."""
        return cls(**config)


def layer_arguments(options: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Takes Keras's own arguments out of a model's `options`."""
    given = {name: options.pop(name) for name in ("name", "dtype", "trainable") if name in options}
    return defaults | {name: value for name, value in given.items() if value is not None}
