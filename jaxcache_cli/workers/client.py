# FORWARD
# ruff: noqa
from .worker import NoBackendError as NoBackendError
from .worker import TaskError as TaskError
from .worker import Worker as Worker
from .worker import WorkerDiedError as WorkerDiedError
