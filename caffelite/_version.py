__version__ = "0.1.0"
CAFFE_VERSION = "1.0.0"
"""That of the Caffe whose interface this is."""
