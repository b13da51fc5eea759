"""Text to text: `Seq2Seq`, its batches and its signatures."""
