SET LOCAL lock_timeout = '5s';

DROP FUNCTION @schema@.cancel,
    @schema@.publish(text, json, text, text, jsonb, text, interval, timestamptz, text, text),
    @schema@.publish(text, jsonb, text, text, jsonb, text, interval, timestamptz, text, text),
    @schema@.publish(text, text, text, text, jsonb, text, interval, timestamptz, text, text),
    @schema@.publish(text, bytea, text, text, jsonb, text, interval, timestamptz, text, text),
    @schema@._publish, @schema@._wake, @schema@._gate;
