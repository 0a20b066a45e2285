# For GPUs: all of COCO, with the paper's layer sizes, dropout, learning rate, batch (100 images of 5 captions) and epochs.
epochs: 30
validations: 10
batch_size: 500
batch_parts: 1
optimizer: adamw
learning_rate: 0.0005
data:
  max_words: 20
  min_word_count: 6
model:
  hidden: 1024
  embedding: 512
  attention: 512
  dropout: 0.5
  regions:
    min_score: 0.5
    max_regions: 100
    grid_side: 16
