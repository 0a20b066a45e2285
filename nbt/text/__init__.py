"""Text processing: tokenization, English grammar, category names, the vocabulary, n-grams and text embeddings."""
