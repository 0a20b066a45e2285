epochs: 4
validations: 1
batch_parts: 1
learning_rate: 0.003 # selected by eval/rates.py
data:
  max_words: 20
  layout_captions: 1
model:
  arch: updown
