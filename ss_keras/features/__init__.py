"""Any features to text or labels, through an encoder of the user's: `EncoderDecoder`."""
