"""What the scripts that run caffelite beside other engines share.

`engines`, `worker`, `layer_worker` and `bvlc_blobs` also run in BVLC Caffe's Python 3.8, and import caffelite only
to time it.
"""
