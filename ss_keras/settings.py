# The sign that makes a greater score the better one.
MONITORS = {"bleu": 1, "chrf": 1, "word_error_rate": -1, "symbol_error_rate": -1}
