"""Workers that hold a load and time it. Nothing here knows a protocol."""
