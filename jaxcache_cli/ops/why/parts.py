# FORWARD
# ruff: noqa
from ..find_run import Bookmark as Bookmark
from ..find_run import RunPart as Part
from ..find_run import bookmark as bookmark
from ..find_run import whole_run as whole
from ..find_run import part_since as since
from ..find_run import part_of_function as of_function
from ..find_run import work_of_function as work_of_function
