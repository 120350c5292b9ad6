SET LOCAL lock_timeout = '5s';

DROP FUNCTION
    @schema@._end_leases,
    @schema@._reap,
    @schema@._return,
    @schema@._renew,
    @schema@._ack_or_abort,
    @schema@._ack,
    @schema@._fetch,
    @schema@._rows,
    @schema@._take_turn;
