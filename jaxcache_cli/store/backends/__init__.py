"""Where bytes are kept: a folder or a bucket, behind one contract."""
