# Named sets of options for train.py. A key is a flag's name, and `base` names a config to build
# on. Each fixes the global batch, so it trains the same on any number of replicas.

resnet50:
  model: resnet50
  dataset: imagenet
  image_size: 224
  precision: mixed
  label_smoothing: 0.1
  warmup_epochs: 5
  global_batch_size: 256
  micro_batch_size: 32
  num_epochs: 100
  learning_rate: 0.1
  schedule: cosine
  weight_decay: 1e-4

# 20 samples on each of 16 replicas, 6 times over. Batch norm spans 40 samples, so that is the
# micro-batch here.
resnet50_mlperf_pod16_bs20:
  base: resnet50
  global_batch_size: 1920
  micro_batch_size: 40
  num_epochs: 40
  learning_rate: 3.823
  schedule: polynomial
  decay_epochs: 39
  weight_decay: 2.5e-5
  ckpts_per_epoch: 1/4
  epochs_per_validation: 4
  target_accuracy: 0.759

# 18 samples on each of 16 replicas, 12 times over.
resnet50_mlperf_pod16_lars:
  base: resnet50_mlperf_pod16_bs20
  global_batch_size: 3456
  micro_batch_size: 18
  num_epochs: 38
  optimizer: lars
  lars_eta: 1e-3
  learning_rate: 10.525
  warmup_epochs: 2
  decay_epochs: 36
  weight_decay: 5e-5

# 16 samples on each of 4 replicas, 128 times over. Give it --devices-per-replica 4.
resnet50_16ipus_8k_bn_pipeline:
  base: resnet50
  global_batch_size: 8192
  micro_batch_size: 16
  learning_rate: 1.0
  schedule: stepped-cosine
  bn_momentum: 0.97
  # After block 2 of group 1, block 1 of group 2 and block 2 of group 3.
  pipeline_cuts: [layer1.1, layer2.0, layer3.1]

resnet8_fashion_mnist:
  model: resnet8
  dataset: fashion-mnist
  image_size: 32
  global_batch_size: 192
  micro_batch_size: 32
  num_epochs: 6
  learning_rate: 0.3
  warmup_epochs: 0.5
  schedule: cosine
  weight_decay: 5e-4
  label_smoothing: 0.1

# For quick runs.
resnet8_test:
  base: resnet8_fashion_mnist
  global_batch_size: 128
  micro_batch_size: 8
  num_epochs: 1
  learning_rate: 0.1
  warmup_epochs: 0
