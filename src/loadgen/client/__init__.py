"""`loadgen.Client`, for applications.

A request never leaves its caller's thread, since a hand-over would cost as much as all the rest. A task sends it on
its own loop's connections (async_transport.py), and a blocking caller on a socket that it drives itself
(blocking_transport.py). Only the control calls run on a thread of the client's (session.py).
"""
