SET LOCAL lock_timeout = '5s';

DROP FUNCTION
    @schema@._claim_lone,
    @schema@._claim,
    @schema@._has_backlog,
    @schema@._peek,
    @schema@._scan_start,
    @schema@._is_current;
DROP TYPE @schema@._cursor;
