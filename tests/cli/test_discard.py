"""--discard, from the flag to the reports."""

import pytest

from tests.load.running import measure, rows, served


@pytest.mark.parametrize("seconds", [0, 0.25])
def test_the_reports_account_for_every_request_that_the_server_saw(loadgen, triton, seconds):
    before = served(triton, "paced")
    run, outcome = measure(
        loadgen, triton, f"-m paced --request-rate-range 50 --request-count 30 --discard {seconds} -o a.csv"
    )
    (row,) = rows(loadgen.folder / "a.csv")
    assert int(row["sent_requests"]) == served(triton, "paced") - before == 30
    # One request is due every 20 ms.
    assert int(row["warm_up_requests"]) == pytest.approx(seconds * 50, abs=0.5)
    assert float(row["warm_up_s"]) == pytest.approx(seconds)
    left_out = f"{run.levels[0].ledger.warm_up} as warm-up (250 ms)" if seconds else "none"
    assert f"Left out of the figures: {left_out}, of 30 requests sent" in outcome.out
