"""What all models that write tokens share: vocabularies, the decoder, its losses and scores."""
