SET LOCAL lock_timeout = '5s';

DROP TABLE @schema@.inbox, @schema@.bindings, @schema@.paused_queues, @schema@.dead_letters,
    @schema@.waiting_keys, @schema@.leases, @schema@.messages, @schema@.schema_compatibility;
