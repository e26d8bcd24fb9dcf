"""Making a deploy net and its weights from a training net, or from another deploy net."""

from caffelite.deploy.check import CheckError
from caffelite.deploy.deployment import Deployment
from caffelite.deploy.steps import deploy

__all__ = ["CheckError", "Deployment", "deploy"]
