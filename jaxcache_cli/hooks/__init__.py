"""What runs inside the user's interpreter.

That interpreter may hold nothing but JAX, on Python 3.10, with this package loaded under a private name. So this
layer and those below it use relative imports, and import third-party code only when it is needed.
"""
