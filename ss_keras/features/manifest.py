"""The manifest of an `EncoderDecoder`'s export."""

from ss_keras.serving.manifest import Arrays, Manifest, Part
from ss_keras.tokens.decoding import DecodingPart


class _Model(Part):
    aligned: bool
    max_source_length: int


class _Features(Part):
    shape: list[int | None]
    dtype: str


class FeatureManifest(Manifest):
    kind = "features"
    decoding: DecodingPart
    model: _Model
    features: _Features

    def check_replies(self, signature: str, alone: Arrays, together: Arrays) -> None:
        if not (alone["valid"][0] and together["valid"][0]):
            raise ValueError("the encoder gives no usable states for the example row.")
