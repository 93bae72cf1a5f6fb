# FORWARD
# ruff: noqa
from ..frames import CompileInputs as Compiling
from ..frames import JaxFrames as Frames
from ..frames import JittedCall as Jitted
from ..frames import LibraryJitCall as Relay
from ..frames import describe_type as describe_type
from ..frames import mark_tracing_call as mark_tracing_call
from ..frames import static_parameters as static_parameters
