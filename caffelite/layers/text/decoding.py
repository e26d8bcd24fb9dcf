"""Reading the best path, and comparing it with the labels."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Blob
from caffelite.layers.base import Layer
from caffelite.layers.text import transcripts
from caffelite.proto.caffe_pb2 import CTCDecoderParameter, LabelsequenceAccuracyParameter


class PathReader(Layer, tops=1):
    """The base of layers that take the best class at each step, and so have a gradient of zero."""

    labels = (0, 1)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self.reshape(bottom, top)

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        for blob, wanted in zip(bottom, propagate_down, strict=True):
            if wanted:
                blob.diff[...] = 0


class CTCGreedyDecoder(PathReader, type="CTCGreedyDecoder", bottoms=(1, 2)):
    """From scores (T, N, classes), each item's best class at each step, with repeats merged and blanks dropped.

    The top is (N, T, 1, 1), padded with -1. With labels (N, L) as a second bottom it is (1, 2, 1, 1) instead: 1 less
    the mean of the edit distance over the longer length, and the share of items that are read exactly.
    """

    param: CTCDecoderParameter

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        steps, items, classes = self._sizes = transcripts.score_sizes(bottom[0].shape)
        self._blank = transcripts.blank_class(self.param.blank_index, classes)
        if len(bottom) == 1:
            top[0].reshape(items, steps, 1, 1)
        else:
            transcripts.check_rows(bottom[1].shape, items)
            top[0].reshape(1, 2, 1, 1)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        paths = bottom[0].data.reshape(self._sizes).argmax(axis=2).T
        read = transcripts.from_paths(paths, self._blank, merge_repeats=self.param.ctc_merge_repeated)
        if len(bottom) == 1:
            top[0].assign(read.reshape(top[0].shape))
            return
        truth = transcripts.from_labels(bottom[1].data, self._sizes[2], self._blank)
        distances = transcripts.edit_distances(truth, read)
        longer = np.maximum(transcripts.lengths(read), transcripts.lengths(truth)).clip(min=1)
        totals = np.array([(1 - distances / longer).sum(), (distances == 0).sum()])
        top[0].assign(totals.reshape(top[0].shape) / max(len(read), 1))


class LabelsequenceAccuracy(PathReader, type="LabelsequenceAccuracy", bottoms=2):
    """The share of items that CTCGreedyDecoder would read exactly. Here the scores are (N, T, classes)."""

    param: LabelsequenceAccuracyParameter

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        items, _, classes = self._sizes = transcripts.score_sizes(bottom[0].shape, "items, steps")
        self._blank = transcripts.blank_class(self.param.blank_label, classes)
        transcripts.check_rows(bottom[1].shape, items)
        top[0].reshape()

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        read = transcripts.from_paths(bottom[0].data.reshape(self._sizes).argmax(axis=2), self._blank)
        truth = transcripts.from_labels(bottom[1].data, self._sizes[2], self._blank)
        top[0].assign(transcripts.are_equal(read, truth).sum() / max(len(read), 1))
