"""Notices a request after warm-up, and finds what sets it apart. It needs none of the other hooks."""
