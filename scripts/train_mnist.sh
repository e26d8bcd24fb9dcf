#!/bin/sh
# From MNIST or Fashion-MNIST to a trained LeNet.
#
#   scripts/train_mnist.sh IDX_FOLDER WORK_FOLDER [ITERATIONS]
#
# IDX_FOLDER holds the data set's four files, gzipped or not. They are named alike in both sets:
#   MNIST          https://github.com/cvdfoundation/mnist
#   Fashion-MNIST  https://github.com/zalandoresearch/fashion-mnist, or Debian's package dataset-fashion-mnist
set -eu
usage="usage: $0 IDX_FOLDER WORK_FOLDER [ITERATIONS]"
source=${1:?$usage} work=${2:?$usage} iterations=${3:-10000}

idx() { if [ -f "$source/$1" ]; then echo "$source/$1"; else echo "$source/$1.gz"; fi; }

caffelite convert_mnist_data "$(idx train-images-idx3-ubyte)" "$(idx train-labels-idx1-ubyte)" "$work/train_lmdb"
caffelite convert_mnist_data "$(idx t10k-images-idx3-ubyte)" "$(idx t10k-labels-idx1-ubyte)" "$work/test_lmdb"

cp "$(dirname "$0")"/../data/lenet_train_test.prototxt "$(dirname "$0")"/../data/lenet_deploy.prototxt "$work"
cd "$work"
cat > lenet_solver.prototxt <<END
net: "lenet_train_test.prototxt"
max_iter: $iterations random_seed: 1
base_lr: 0.02 lr_policy: "poly" power: 1 momentum: 0.9 weight_decay: 0.0005
test_iter: 100 test_interval: $iterations test_initialization: false
display: 500 snapshot_prefix: "lenet" solver_mode: CPU
END
caffelite train -solver lenet_solver.prototxt
