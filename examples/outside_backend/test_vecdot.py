from unigemm.conformance.suite import conformance_test

test_conformance = conformance_test("vecdot", device="cpu")
