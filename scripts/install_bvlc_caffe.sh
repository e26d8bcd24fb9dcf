#!/bin/sh
# Install BVLC Caffe 1.0 for the CPU into FOLDER, unless it is there already. CAFFELITE_BVLC can then name FOLDER.
# It takes about 2 GB from conda-forge, and needs micromamba and Linux on x86-64.
set -eu
folder=${1:?usage: $0 FOLDER}

has_pycaffe() { "$folder/bin/python" -I -c "import caffe"; }
conda_forge() { micromamba "$@" --yes --prefix "$folder" --channel conda-forge >/dev/null; }

if has_pycaffe 2>/dev/null; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "$0: micromamba is not installed" >&2
    exit 1
fi

# The package asks for a scikit-image that is no longer offered, so we name what it needs ourselves.
# It is then installed by its address, which bypasses the solver.
linked="boost=1.72 gflags=2.2 glog=0.4 hdf5=1.10.6 leveldb libgfortran-ng=7 libopencv=4.3 libprotobuf=3.12 lmdb"
linked="$linked openblas snappy=1.1"
imported="h5py numpy=1.19 protobuf=3.12 pyyaml scikit-image scipy six"
# shellcheck disable=SC2086
conda_forge create python=3.8 "libblas=*=*openblas" $linked $imported
address=$(micromamba search --channel conda-forge "caffe=1.0=py38h651ffd7_210" | awk '$1 == "URL" { print $2 }')
conda_forge install "${address:?conda-forge does not offer this build}"
has_pycaffe
