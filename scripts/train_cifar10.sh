#!/bin/sh
# From CIFAR-10 to a small trained net.
#
#   scripts/train_cifar10.sh BATCHES_FOLDER WORK_FOLDER [ITERATIONS]
#
# BATCHES_FOLDER is cifar-10-batches-bin, from the binary version at https://www.cs.toronto.edu/~kriz/cifar.html
set -eu
usage="usage: $0 BATCHES_FOLDER WORK_FOLDER [ITERATIONS]"
source=${1:?$usage} work=${2:?$usage} iterations=${3:-10000}

caffelite convert_cifar_data "$source" "$work" lmdb
cd "$work"
caffelite compute_image_mean cifar10_train_lmdb mean.binaryproto

data() { # phase, database, whether to augment
  cat <<END
layer {
  name: "data" type: "Data" top: "data" top: "label" include { phase: $1 }
  data_param { source: "$2" backend: LMDB batch_size: 100 }
  transform_param { mean_file: "mean.binaryproto" scale: 0.015625 crop_size: 28 mirror: $3 }
}
END
}
stage() { # number, bottom, channels
  cat <<END
layer {
  name: "conv$1" type: "Convolution" bottom: "$2" top: "conv$1"
  convolution_param { num_output: $3 kernel_size: 3 pad: 1 weight_filler { type: "msra" } }
}
layer { name: "relu$1" type: "ReLU" bottom: "conv$1" top: "conv$1" }
layer { name: "pool$1" type: "Pooling" bottom: "conv$1" top: "pool$1" pooling_param { kernel_size: 2 stride: 2 } }
END
}
{
  data TRAIN cifar10_train_lmdb true
  data TEST cifar10_test_lmdb false
  stage 1 data 32
  stage 2 pool1 64
  stage 3 pool2 128
  cat <<END
layer {
  name: "scores" type: "InnerProduct" bottom: "pool3" top: "scores"
  inner_product_param { num_output: 10 weight_filler { type: "gaussian" std: 0.01 } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "scores" bottom: "label" top: "accuracy" include { phase: TEST } }
END
} > cifar10_train_test.prototxt

cat > cifar10_solver.prototxt <<END
net: "cifar10_train_test.prototxt"
max_iter: $iterations random_seed: 1
base_lr: 0.01 lr_policy: "poly" power: 1 momentum: 0.9 weight_decay: 0.001
test_iter: 100 test_interval: $iterations test_initialization: false
display: 500 snapshot_prefix: "cifar10" solver_mode: CPU
END
caffelite train -solver cifar10_solver.prototxt
