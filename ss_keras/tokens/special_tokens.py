"""The ids and the pieces that every vocabulary reserves."""

# These come before the SentencePiece ids, so any model will do and no text can spell them.
PADDING_ID, START_ID, END_ID = 0, 1, 2
NUM_RESERVED = 3

# SentencePiece writes a space as U+2581, so a real U+2581 is spelled with noncharacters.
SPACE_MARK = "\u2581"
ESCAPES = (("\ufdd0", "\ufdd0\ufdd1"), (SPACE_MARK, "\ufdd0\ufdd2"))
# The unknown piece of a vocabulary that we learned. It leaves "<unk>" free to be text, and it is
# what tells such a vocabulary from a user's own.
UNKNOWN_PIECE = "<\ufdd0unk>"
