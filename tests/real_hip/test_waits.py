"""Mappings keep out of the way of queued work."""

from drivers import test_hip_waits as shared

from .scenario import scenario

test_fault = scenario()(shared.test_fault_that_waits_for_a_kernel_keeps_no_allocation_waiting)
test_lease = scenario()(shared.test_lease_that_waits_for_a_kernel_keeps_no_other_lease_waiting)
test_mapping_ahead = scenario()(shared.test_one_wait_serves_all_of_a_model)
test_budget = scenario()(shared.test_mapping_ahead_keeps_to_the_budget)
test_prefetch = scenario()(shared.test_neither_prefetch_nor_preload_waits_for_a_kernel)
