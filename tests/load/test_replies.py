from io import BytesIO
from types import SimpleNamespace

import pytest

from loadgen.load.replies import ReplyChecker
from tests.load.scripted import ScriptedSender


@pytest.mark.parametrize(("spool", "held"), [(None, [1]), (BytesIO(), [1, 2, 3])])
def test_responses_after_the_first_are_held_only_for_an_export(spool, held):
    inspector = SimpleNamespace(keep=lambda slot, reply: reply)
    checker = ReplyChecker(ScriptedSender(), inspector, validates=True, checks_first=True, spool=spool)
    for at_ns in (1, 2, 3):
        checker.add(0, at_ns, list)
    assert [at_ns for at_ns, _ in checker.pending[0]] == held
