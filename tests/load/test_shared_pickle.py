from contextlib import closing

from loadgen.load.shared_pickle import SharedPickler, loads


def test_large_bytes_are_stored_once_and_come_back_whole():
    first, second = bytes(range(256)) * 1000, b"x" * 100_000
    with closing(SharedPickler()) as pickler:
        messages = [pickler.dumps([first, b"small", second, first]) for _ in range(3)]
        assert all(len(message) < 1000 for message in messages)
        assert all(list(map(bytes, loads(message))) == [first, b"small", second, first] for message in messages)
        assert pickler.place(b"y" * 100_000)[1] == len(first) + len(second)
