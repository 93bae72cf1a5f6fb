"""Child processes of the user's interpreter, in which all loading and compiling for a command happens.

`main`, `protocol` and `tasks/` run in the child, under the same limits as the hooks. The rest runs in the command.
"""
