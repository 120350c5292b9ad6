-- Waking the subscribers that sleep.

-- The advisory lock that an idle subscriber of the queue holds.
CREATE OR REPLACE FUNCTION @schema@._wake_lock(queue text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(queue COLLATE "C", @hash@)
$$;

-- Notifies the queues' subscribers, at most once per transaction and queue.
--
-- NOTIFY makes commits take turns, so mode 'auto' skips it if it can share the
-- wake-up lock: then nobody sleeps, and nobody can until this transaction ends. The
-- marks are a local setting, which a savepoint undoes along with the lock and
-- the notification. After 16 queues one notification for all takes the place of
-- further locks.
CREATE OR REPLACE FUNCTION @schema@._wake(queues text[], mode text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    marks text := coalesce(current_setting('postern_@hash@.woken', true), '');
    queue text;
    lock  bigint;
BEGIN
    IF mode = 'never' OR marks = 'all' THEN
        RETURN;
    END IF;
    IF queues[1] = ALL (queues) THEN
        queues := queues[1:1];
    END IF;
    FOREACH queue IN ARRAY queues LOOP
        lock := @schema@._wake_lock(queue);
        CONTINUE WHEN strpos(marks, 'n' || lock || ',') > 0 OR mode = 'auto' AND strpos(marks, 'l' || lock || ',') > 0;
        IF length(marks) - length(replace(marks, ',', '')) >= 16 THEN
            queue := '';
            marks := 'all';
        ELSIF mode = 'auto' AND pg_try_advisory_xact_lock_shared(lock) THEN
            marks := marks || 'l' || lock || ',';
            CONTINUE;
        ELSE
            marks := marks || 'n' || lock || ',';
        END IF;
        PERFORM pg_notify('postern_@hash@', queue);
        EXIT WHEN marks = 'all';
    END LOOP;
    marks := set_config('postern_@hash@.woken', marks, true);
END
$$;
