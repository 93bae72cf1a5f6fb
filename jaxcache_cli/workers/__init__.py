"""Child processes of the user's interpreter, in which all loading and compiling for a command happens.

`worker` and `interpreter` run in the command. The rest runs in the child, under the same limits as the hooks.
"""
