# For a CPU: Flickr30k with Entities, on the detector's boxes.
epochs: 4
validations: 2
data:
  max_words: 20
  min_word_count: 4
  layout_captions: 0
model:
  hidden: 384
  embedding: 192
  attention: 128
  dropout: 0.15
