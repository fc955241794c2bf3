# Version 1 of the format. Every later release must read this file as it is.
version: 1
data:
  source: ../tfds/array_record/imagenet_resized/64x64
  fields: [image, label]
holdout: {fraction: 0.2, seed: 1}
train:
  split: train
  batch_size: 32
  shuffle: true
  seed: 42
  memory: 512MiB
  output: [image, label]
  transforms:
    image:
      - RandomCrop: {size: 64, padding: 4, padding_mode: reflect}
      - RandomHorizontalFlip: 0.5
      - TrivialAugmentWide: {interpolation: bilinear}
      - ToFloat
      - &normalize
        Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
      - ChannelsFirst
val: &evaluation
  batch_size: 512
  transforms:
    image: [ToFloat, *normalize, ChannelsFirst]
test:
  <<: *evaluation
  split: validation
predict:
  split: "validation[:20%]"
  batch_size: 4
  pad_last: true
