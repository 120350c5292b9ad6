SET LOCAL lock_timeout = '5s';

DROP FUNCTION
    @schema@._advance_keys,
    @schema@._due_runs,
    @schema@._parked_run,
    @schema@._park,
    @schema@._leased_keys;
