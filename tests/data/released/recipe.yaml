version: 1
data: {source: packed.h5, fields: [x, note]}
train:
  split: train
  batch_size: 4
  shuffle: true
  seed: 5
  drop_last: true
  output: [x, note]
  transforms:
    x: [{RandomCrop: {size: 6, padding: 1}}, RandomHorizontalFlip, ToFloat]
val: {split: val, batch_size: 2, pad_last: true, seed: 5, transforms: {x: [{CenterCrop: 6}]}}
