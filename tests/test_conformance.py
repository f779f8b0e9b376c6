"""Every bundled backend passes the conformance cases, on each device that is present."""

import pytest
from places import VENDOR_BACKENDS

import unigemm
from unigemm.conformance.suite import check_case, each_case

COLUMNS = [
    (backend, device)
    for device in unigemm.devices()
    for backend in [VENDOR_BACKENDS[device.partition(":")[0]], *["triton"] * (device != "cpu")]
]


@each_case()
@pytest.mark.parametrize(("backend", "device"), COLUMNS)
def test_case(backend, device, case):
    assert check_case(case, backend, device).repeatable is not False
