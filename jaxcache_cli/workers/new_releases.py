# FORWARD
# ruff: noqa
from .interpreter import ensure_known as ensure_known
from .interpreter import learn_release as learn
from .interpreter import learn_from as learn_from
