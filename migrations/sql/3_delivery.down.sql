SET LOCAL lock_timeout = '5s';

DROP FUNCTION @schema@._purge, @schema@._exhume, @schema@._has_backlog, @schema@._end_leases,
    @schema@._renew, @schema@._ack_or_abort, @schema@._ack, @schema@._fetch, @schema@._claim,
    @schema@._parked_run, @schema@._park, @schema@._reap, @schema@._return, @schema@._leased_keys, @schema@._peek,
    @schema@._scan_start, @schema@._rows, @schema@._take_turn;
DROP TYPE @schema@._cursor;
