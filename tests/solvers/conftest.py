import numpy as np
import pytest

from caffelite.data import array_to_datum
from caffelite.db import open_db

LINE = """
    name: "line"
    layer { name: "d" type: "Data" top: "x" top: "l" data_param { source: "db" batch_size: 2 } }
    layer { name: "f" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 1 bias_term: false } }
    layer { name: "fit" type: "EuclideanLoss" bottom: "y" bottom: "l" top: "loss" }
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_db():
    def write(images, labels, backend="lmdb"):
        with open_db("db", "new", backend) as db, db.new_transaction() as transaction:
            for number, (image, label) in enumerate(zip(images, labels, strict=True)):
                transaction.put(f"{number:04d}", array_to_datum(image, int(label)).SerializeToString())

    return write


@pytest.fixture
def line(write_db, tmp_path):
    """Gives the text of a solver that fits y = w x, from w = 0, to ten records. Record i has pixel i and label i."""
    (tmp_path / "net.prototxt").write_text(LINE)

    def definition(fields="", *, rate='base_lr: 0.01 lr_policy: "fixed"', backend="lmdb"):
        if not (tmp_path / "db").exists():
            write_db(np.arange(10, dtype=np.uint8).reshape(10, 1, 1, 1), range(10), backend)
        return f'net: "net.prototxt" {rate} {fields}'

    return definition
