"""The kinds of store: where bytes are kept, behind the one contract in `base.py`.

To add a kind, write its class here, give its URL's scheme a row in `store/opening.py`, and allow it in `settings.py`.
"""
