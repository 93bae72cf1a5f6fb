"""Another that is first imported during a trace."""

SHAPES = []
