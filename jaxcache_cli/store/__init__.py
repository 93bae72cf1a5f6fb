"""Where things live: entries, records, history and run journals, in a folder or a bucket."""
