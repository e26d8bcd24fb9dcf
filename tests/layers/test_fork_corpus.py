"""Other people's deploy nets build, whichever fork they were written for."""

import csv
import sys
from types import SimpleNamespace

import pytest

from caffelite import TEST, Layer, Net
from caffelite.errors import DefinitionError

REFUSED = {
    "arrybn+opencv_extra/testdata/dnn/layers/reshape_and_slice_routines.prototxt": "counts only with an input_shape",
    "wateryym+authorship-recognition/lenet.prototxt": ":4: input_dim has no value",
}


class OneRegion(Layer):
    """Stands in for the corpus's Python layers, whose modules it lacks. Only the shape of the top matters."""

    def reshape(self, bottom, top):
        top[0].reshape(1, 5)


@pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")
def test_deploy_nets_build(corpus, monkeypatch):
    for module in "pyloss", "rpn.proposal_layer":
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(EuclideanLossLayer=OneRegion, ProposalLayer=OneRegion))
    with (corpus / "manifest.tsv").open(newline="") as file:
        paths = [row["path"] for row in csv.DictReader(file, delimiter="\t") if row["kind"] == "deploy"]
    for path in paths:
        if path in REFUSED:
            with pytest.raises(DefinitionError, match=REFUSED[path]):
                Net(corpus / path, TEST)
        else:
            assert Net(corpus / path, TEST).layers
