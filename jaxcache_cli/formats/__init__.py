"""Bytes in, facts out. Nothing here touches a cache or decides anything."""
