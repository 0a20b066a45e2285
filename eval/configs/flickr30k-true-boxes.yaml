# The same as flickr30k.yaml, with the ground-truth boxes of Entities as the regions.
epochs: 4
validations: 2
data:
  max_words: 20
  min_word_count: 4
  layout_captions: 0
  true_boxes: true
model:
  hidden: 384
  embedding: 192
  attention: 128
  dropout: 0.15
