"""The interface of `cv2.dnn`, for Caffe's and Darknet's models. It needs no OpenCV."""

from caffelite.dnn.boxes import NMSBoxes as NMSBoxes
from caffelite.dnn.boxes import NMSBoxesBatched as NMSBoxesBatched
from caffelite.dnn.constants import *  # noqa: F403
from caffelite.dnn.custom import registerLayer as registerLayer
from caffelite.dnn.custom import unregisterLayer as unregisterLayer
from caffelite.dnn.detection import DetectionModel as DetectionModel
from caffelite.dnn.images import blobFromImage as blobFromImage
from caffelite.dnn.images import blobFromImages as blobFromImages
from caffelite.dnn.images import imagesFromBlob as imagesFromBlob
from caffelite.dnn.layer import Layer as Layer
from caffelite.dnn.models import ClassificationModel as ClassificationModel
from caffelite.dnn.models import KeypointsModel as KeypointsModel
from caffelite.dnn.models import Model as Model
from caffelite.dnn.models import SegmentationModel as SegmentationModel
from caffelite.dnn.net import Net as Net
from caffelite.dnn.opencv import install as install
from caffelite.dnn.readers import readNet as readNet
from caffelite.dnn.readers import readNetFromCaffe as readNetFromCaffe
from caffelite.dnn.readers import readNetFromDarknet as readNetFromDarknet
from caffelite.errors import CaffeError

error = CaffeError
"""What stands for `cv2.error`."""
