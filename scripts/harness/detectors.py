"""An SSD's training as a task: its own train net on a database of scenes, and the same batches for PyTorch."""

import io
from pathlib import Path

import numpy as np
from make_scenes import CLASSES, SAMPLE, SIDE, scene

from caffelite import Net
from caffelite.db import open_db
from caffelite.net.filtering import is_included
from caffelite.proto import read_net
from caffelite.proto.caffe_pb2 import TRAIN, AnnotatedDatum, NetParameter, NetState

SMALL_SSD = SAMPLE.with_name("ssd_train_test.prototxt")
PHOTO = 500, 375
"""The usual width and height in PASCAL VOC, which the scenes get for a net that takes more than their own size."""
BATCHES = 4


def trains_detector(net: NetParameter) -> bool:
    return any(layer.type == "MultiBoxLoss" for layer in net.layer)


def train_net(prototxt: Path) -> NetParameter:
    """As it is, with all its augmentation, but reading `train_lmdb`."""
    net = NetParameter(layer=[x for x in read_net(prototxt).param.layer if is_included(x, NetState(phase=TRAIN))])
    net.layer[0].data_param.source = "train_lmdb"
    return net


def write_database(net: NetParameter) -> None:
    """Of JPEG files, into the present folder."""
    data, random = net.layer[0], np.random.default_rng(0)
    width, height = size = PHOTO if data.transform_param.resize_param.width > SIDE else (SIDE, SIDE)
    objects = net.layer[-1].multibox_loss_param.num_classes - 1
    with np.load(SAMPLE) as sample:
        images, labels = sample["train_images"], sample["train_labels"]
    with open_db("train_lmdb", "new") as db, db.new_transaction() as transaction:
        for number in range(BATCHES * data.data_param.batch_size):
            picture, _, items = scene(random, images, labels)
            picture.resize(size).save(file := io.BytesIO(), "JPEG", quality=92)
            datum = {"data": file.getvalue(), "encoded": True, "channels": 3, "height": height, "width": width}
            record = AnnotatedDatum(datum=datum, type=AnnotatedDatum.BBOX)
            for name, corners in items:
                box = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners / SIDE, strict=True))
                record.annotation_group.add(group_label=1 + CLASSES.index(name) % objects, annotation=[{"bbox": box}])
            transaction.put(f"{number:08}", record.SerializeToString())


def save_for_pytorch(net: Net) -> None:
    """The priors, and the first batches as the data layer makes them."""
    names = [*net.layers[0].layer_param.top, net.layers[-1].layer_param.bottom[2]]
    batches = [net.forward(names) for _ in range(BATCHES)]
    images, truth, priors = ([batch[name] for batch in batches] for name in names)
    np.savez("train", *truth, images=images, priors=priors[0].reshape(2, -1, 4))
