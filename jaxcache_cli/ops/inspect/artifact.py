# FORWARD
# ruff: noqa
from . import Artifact as Artifact
from . import naming as naming
from . import open_entry as open_entry
from . import open_artifact as open_artifact
from . import read_facts as read_facts
