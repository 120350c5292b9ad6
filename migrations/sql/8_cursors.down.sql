SET LOCAL lock_timeout = '5s';

DROP TABLE @schema@.cursors;
DROP TYPE @schema@._candidates, @schema@._scan_cursor;
