"""AMD's runtime does what the fake HIP does. If a new one fails here, teach the fake its ways."""

import signal

from drivers import test_hip_behaviour as shared

from .scenario import scenario

test_waits = scenario()(shared.test_which_calls_wait_for_queued_work)
test_leaks = scenario()(shared.test_which_frees_give_nothing_back)
test_captures = scenario()(shared.test_what_ends_a_capture)
test_mistakes = scenario()(shared.test_which_mistakes_go_unreported)
test_errors = scenario()(shared.test_which_errors_stay_with_the_thread)
test_device_addresses = scenario(HSA_USE_SVM="0")(
    shared.test_registered_memory_has_another_address_without_shared_virtual_memory
)
test_unregistering = scenario(exit_code=-signal.SIGABRT)(
    shared.test_unregistering_from_the_middle_is_fatal
)
