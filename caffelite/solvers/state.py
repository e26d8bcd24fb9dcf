"""What training changes, which is what a snapshot keeps."""

from caffelite.engine import Blob
from caffelite.net import Net, weights
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers import rates
from caffelite.solvers.plateau import Plateau
from caffelite.solvers.ranks import Ranks


class TrainingState:
    """A solver without its loop: the part that snapshots, checkpoints and the log work on."""

    def __init__(
        self, param: SolverParameter, ranks: Ranks, net: Net, test_nets: list[Net], history: list[Blob]
    ) -> None:
        self.param = param
        self.ranks = ranks
        self.net = net
        self.test_nets = test_nets
        self.history = history
        """The tensors that the update rule keeps between iterations, in a solverstate's order."""
        self.iter = 0
        self.current_step = 0
        """How often the rate has dropped under the step, multistep and plateau policies."""
        self.plateau = Plateau()

    @property
    def lr(self) -> float:
        """The learning rate of the next iteration."""
        return rates.rate(self.param, self.iter, self.steps_down)

    @property
    def steps_down(self) -> int:
        """What `current_step` becomes in the next iteration."""
        return rates.steps_down(self.param, self.iter, self.current_step, self.plateau.last_event)

    def broadcast_weights(self) -> None:
        """Give every rank the first one's weights."""
        if self.ranks.count > 1:
            weights.conform(self.net.wiring, self.ranks.from_first(lambda: weights.blob_shapes(self.net.wiring.layers)))
            for parameter in self.net.wiring.parameters:
                parameter.blob.assign(self.ranks.from_first(parameter.blob.peek))
