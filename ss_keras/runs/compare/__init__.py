"""`compare`: several runs, and which of them is best."""
