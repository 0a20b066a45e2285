epochs: 4
validations: 1
batch_parts: 1
learning_rate: 0.006 # selected by eval/rates.py
data:
  max_words: 20
  layout_captions: 1
model:
  arch: transformer
  hidden: 448 # About as many parameters as the LSTMs.
  dropout: 0.1
