import io

import pytest

from common.launch.output import Relay, Report

RULE = b"-" * 74 + b"\n"


@pytest.mark.parametrize("cut", [4, 8, 17, 92, 110, 197])
def test_reports_and_needless_banners_are_taken_out_across_chunks(capfdbinary, cut):
    useful = RULE + b"There are not enough slots\n" + RULE
    stream = b"\r50%\x1emxzoo 3 a -9\n" + RULE + b"MPI_ABORT was invoked on rank\n" + RULE + b"\r100%\n" + useful
    log = io.BytesIO()
    relay = Relay(log)
    reports = [report for chunk in (stream[:cut], stream[cut:], b"") for report in relay.sift(chunk)]
    assert reports == [Report(3, "a", -9)] and relay.aborted
    assert capfdbinary.readouterr().err == b"\r50%\r100%\n" + useful
    assert log.getvalue() == b"100%\n" + useful  # only the last frame of a progress bar
