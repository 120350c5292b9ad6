-- Messages that have a deduplication key, which publishers may change while they wait.

-- Removes the message with this deduplication key from the queue and from the
-- queues bound to it. Returns 'cancelled', 'not_found', or 'leased' if a copy is
-- being handled and stays.
CREATE OR REPLACE FUNCTION @schema@.cancel(queue text, dedup_key text) RETURNS text LANGUAGE plpgsql @pinned@ AS $$
DECLARE
    queues    text[] := ARRAY(SELECT b.target FROM @schema@.bindings b WHERE b.source = cancel.queue) || queue;
    cancelled boolean;
    leased    bigint[];
BEGIN
    -- array_position hides the queue from the planner, which leaves it the deduplication index.
    LOOP
        BEGIN
            WITH gone AS (
                DELETE FROM @schema@.messages m
                WHERE m.dedup_key = cancel.dedup_key AND array_position(queues, m.queue) > 0 AND NOT m.taken RETURNING 1
            )
            SELECT EXISTS (SELECT FROM gone), ARRAY(
                SELECT m.seq FROM @schema@.messages m
                WHERE m.dedup_key = cancel.dedup_key AND array_position(queues, m.queue) > 0 AND m.taken)
            INTO cancelled, leased;
            -- A delete that loses to a claim keeps its lock on the row, which would
            -- hold up that subscriber's flush. Undoing the block lets go of it.
            IF EXISTS (SELECT FROM @schema@.messages m WHERE m.dedup_key = cancel.dedup_key
                       AND array_position(queues, m.queue) > 0 AND m.taken AND m.seq <> ALL (leased)) THEN
                RAISE SQLSTATE 'PO002';
            END IF;
            RETURN CASE WHEN leased <> '{}' THEN 'leased' WHEN cancelled THEN 'cancelled' ELSE 'not_found' END;
        EXCEPTION WHEN SQLSTATE 'PO002' THEN
            NULL;
        END;
    END LOOP;
END
$$;

-- Marks the leased messages that have a deduplication key, which settles the race
-- with a cancel. _read_lease reports a row that could not be marked as contested.
CREATE OR REPLACE FUNCTION @schema@._mark_taken(q text, seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @schema@.messages m SET taken = true WHERE m.ctid = ANY (ARRAY(
        SELECT f.ctid FROM @schema@.messages f
        WHERE f.ctid = ANY (ARRAY(SELECT r.tid FROM @schema@._find(q, seqs) r WHERE r.dedup_key IS NOT NULL))
        FOR UPDATE SKIP LOCKED));
END
$$;
