"""What the scripts that run caffelite beside other engines share.

`engines`, `jobs`, `bvlc_blobs` and the three workers also run in BVLC Caffe's Python 3.8, and import caffelite
only to time it.
"""
