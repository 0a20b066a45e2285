# For a CPU, and a few thousand images.
epochs: 7
validations: 4
data:
  max_words: 20
  min_word_count: 3
model:
  hidden: 384
  embedding: 192
  attention: 128
  dropout: 0.25
