SET LOCAL lock_timeout = '5s';

DROP FUNCTION
    @schema@._purge,
    @schema@._exhume;
