-- Reading, settling and ending leases. docs/architecture.md has the protocol.
--
-- Whatever puts a message into a lease, or takes a living one out, first takes
-- the queue's turn. Deleting and renewing do not.
SET LOCAL lock_timeout = '5s';

-- Waits for the queue's turn, which lasts until commit. Later statements must
-- see what the previous holder did, hence READ COMMITTED.
CREATE FUNCTION @schema@._take_turn(queue text) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE invalid_transaction_state USING MESSAGE = 'this call needs a READ COMMITTED transaction';
    END IF;
    RETURN CASE WHEN pg_advisory_xact_lock(@hash@, hashtext(queue COLLATE "C")) IS NOT NULL THEN clock_timestamp() END;
END
$$;

-- The queue's messages with the given seqs, which are sorted; n is a row's place among them.
--
-- Before version 17, "seq = ANY (...)" may be planned as a filter on the whole
-- queue, so rows are found here and then changed by tid. Seqs that lie close
-- together take one range scan, and others a probe each. width_bucket is a binary search.
CREATE FUNCTION @schema@._rows(q text, seqs bigint[]) RETURNS TABLE (
    n integer, tid tid, seq bigint, created_at timestamptz, returned_by bigint, attempts integer, crashes integer, taken boolean,
    id text, key text, subject text, dedup_key text, headers jsonb, payload bytea
) LANGUAGE sql STABLE AS $$
    SELECT width_bucket(m.seq, w.seqs), m.*
    FROM (SELECT seqs[:] AS seqs, -- a flat copy; PL/pgSQL's own would be flattened at every use
                 CASE WHEN seqs[cardinality(seqs)] - seqs[1] < 4 * cardinality(seqs) THEN seqs[cardinality(seqs)] END AS close_to
          OFFSET 0) w,
         unnest(CASE WHEN w.close_to IS NULL THEN w.seqs ELSE w.seqs[1:1] END) AS low,
         LATERAL (
            SELECT x.ctid, x.seq, x.created_at, x.returned_by, x.attempts, x.crashes, x.taken,
                   x.id, x.key, x.subject, x.dedup_key, x.headers, x.payload
            FROM @schema@.messages x WHERE x.queue = q AND x.seq BETWEEN low AND coalesce(w.close_to, low) OFFSET 0) m
    WHERE w.seqs[width_bucket(m.seq, w.seqs)] = m.seq
$$;

-- The messages of a lease. contested marks one that a cancel may be removing.
CREATE FUNCTION @schema@._fetch(q text, lease_token bigint) RETURNS TABLE (
    seq bigint, created_at timestamptz, attempts integer, crashes integer, contested boolean,
    id text, key text, subject text, headers text, payload bytea
) LANGUAGE plpgsql STABLE @pinned@ AS $$
BEGIN
    RETURN QUERY
    SELECT m.seq, m.created_at, m.attempts, m.crashes, m.dedup_key IS NOT NULL AND NOT m.taken,
           m.id, m.key, m.subject, m.headers::text, m.payload
    FROM @schema@.leases l, @schema@._rows(q, l.seqs) m WHERE l.token = lease_token;
END
$$;

-- Deletes finished messages and returns those that it deleted. seqs is sorted
-- and tokens is parallel to it. returned_by completes the fence: it is what this
-- statement sees of a lease that ends while it runs.
CREATE FUNCTION @schema@._ack(q text, seqs bigint[], tokens bigint[], durable boolean)
RETURNS SETOF bigint LANGUAGE plpgsql @pinned@ AS $$
DECLARE
    setting text := CASE WHEN NOT durable THEN set_config('synchronous_commit', 'off', true) END;
BEGIN
    RETURN QUERY DELETE FROM @schema@.messages m
    WHERE m.ctid = ANY (ARRAY(
            SELECT r.tid FROM @schema@._rows(q, seqs) r
            WHERE tokens[r.n] = ANY (ARRAY(SELECT l.token FROM @schema@.leases l WHERE l.token = ANY (tokens)))))
      AND (m.returned_by IS NULL OR m.returned_by <> tokens[width_bucket(m.seq, seqs)])
    RETURNING m.seq;
END
$$;

-- Deletes one message in its handler's transaction, and ruins that transaction if the lease is lost.
CREATE FUNCTION @schema@._ack_or_abort(q text, seq bigint, lease_token bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema@._ack(q, ARRAY[seq], ARRAY[lease_token], true);
    IF NOT FOUND THEN
        RAISE SQLSTATE 'PO001' USING MESSAGE = 'the lease on this message was lost, or it is already acknowledged';
    END IF;
END
$$;

-- Extends leases and returns those that still exist. If suspects is set, those
-- messages are about to run, and take the blame should their lease expire.
CREATE FUNCTION @schema@._renew(tokens bigint[], lease_us bigint, suspects bigint[])
RETURNS SETOF bigint LANGUAGE plpgsql @pinned@ AS $$
BEGIN
    RETURN QUERY UPDATE @schema@.leases l
    SET expires_at = greatest(l.expires_at, clock_timestamp() + lease_us * interval '1 microsecond'), accused = coalesce(suspects, l.accused)
    WHERE l.token = ANY (tokens) RETURNING l.token;
END
$$;

-- Takes messages out of a lease. The arrays are parallel and sorted by seq. A fate is
--   release  deliver again after the delay, with no attempt spent
--   retry    the same, with one spent
--   dead     move to dead letters
--   hold     the same, and its key waits for a redrive or a purge
--   crash    the lease expired. Two of these make a suspect. After that only the
--            accused count: a group is then tried one by one, and one alone spends an attempt.
-- Never waits for a message's lock, because the queue would wait with it: a
-- locked row stays in the lease and is reported. moved is null if the lease is gone.
CREATE FUNCTION @schema@._return(
    q text, lease_token bigint, seqs bigint[], fates text[], delays_us bigint[], errors text[],
    OUT moved bigint[], OUT locked bigint[]
) LANGUAGE plpgsql @pinned@ AS $$
#variable_conflict use_variable
DECLARE
    moment timestamptz := @schema@._take_turn(q);
    listed bigint[];
    blamed bigint[];
    dying  tid[];
    living tid[];
BEGIN
    SELECT l.seqs, l.accused INTO listed, blamed FROM @schema@.leases l WHERE l.token = lease_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    WITH present AS MATERIALIZED (
        SELECT r.tid, r.seq, fates[r.n] IN ('dead', 'hold') AS dies FROM @schema@._rows(q, seqs) r
        WHERE (r.seq IN (SELECT unnest(listed))) IS TRUE -- a repeated call must not touch what has left the lease
    ), free AS MATERIALIZED (
        SELECT m.seq FROM @schema@.messages m WHERE m.ctid = ANY (ARRAY(SELECT p.tid FROM present p)) FOR UPDATE SKIP LOCKED
    )
    SELECT coalesce(array_agg(p.seq) FILTER (WHERE p.free), '{}'), coalesce(array_agg(p.seq) FILTER (WHERE NOT p.free), '{}'),
           array_agg(p.tid) FILTER (WHERE p.free AND p.dies), array_agg(p.tid) FILTER (WHERE p.free AND NOT p.dies)
    INTO moved, locked, dying, living
    FROM (SELECT x.*, x.seq IN (SELECT f.seq FROM free f) AS free FROM present x OFFSET 0) p;

    WITH died AS (
        DELETE FROM @schema@.messages m WHERE m.ctid = ANY (dying)
        RETURNING m.*, width_bucket(m.seq, seqs) AS n
    ), buried AS (
        -- Without an error of its own, the message dies of its earlier crashes.
        INSERT INTO @schema@.dead_letters AS x (seq, created_at, died_at, attempts, holds_key, queue, id, key, subject, headers, error, payload)
        SELECT d.seq, d.created_at, moment, d.attempts + (errors[d.n] IS NOT NULL)::int, d.key IS NOT NULL AND fates[d.n] = 'hold',
               q, d.id, d.key, d.subject, d.headers, coalesce(errors[d.n], d.last_error, ''), d.payload
        FROM died d
        RETURNING x.key, x.seq, x.holds_key
    ), returned AS (
        UPDATE @schema@.messages m SET (returned_by, taken, parked, due_at, attempts, crashes, last_error) = (
            SELECT lease_token, false, m.key IS NOT NULL,
                   CASE WHEN m.key IS NULL THEN moment + coalesce(delays_us[r.n], 0) * interval '1 microsecond' END,
                   m.attempts + (fates[r.n] = 'retry' OR r.guilty)::int,
                   CASE WHEN fates[r.n] = 'retry' THEN 0
                        WHEN fates[r.n] = 'crash' AND (m.crashes < 2 OR m.seq = ANY (blamed)) THEN m.crashes + 1 ELSE m.crashes END,
                   CASE WHEN r.guilty THEN 'the process died or stalled while it handled this message'
                        ELSE coalesce(errors[r.n], m.last_error) END
            FROM (SELECT width_bucket(m.seq, seqs) AS n,
                         fates[1] = 'crash' AND ARRAY[m.seq] IS NOT DISTINCT FROM blamed AS guilty) r)
        WHERE m.ctid = ANY (living)
        RETURNING m.key, m.seq, moment + coalesce(delays_us[width_bucket(m.seq, seqs)], 0) * interval '1 microsecond' AS due_at
    ), waiting AS (
        INSERT INTO @schema@.waiting_keys AS w (queue, key, due_at, from_seq)
        SELECT q, k.key, max(k.due_at), min(k.seq)
        FROM (SELECT r.key, r.seq, r.due_at FROM returned r WHERE r.key IS NOT NULL
              UNION ALL SELECT b.key, b.seq, 'infinity' FROM buried b WHERE b.holds_key) k
        GROUP BY k.key
        ON CONFLICT (key, queue) DO UPDATE
        SET due_at = greatest(w.due_at, excluded.due_at), from_seq = least(w.from_seq, excluded.from_seq)
    )
    UPDATE @schema@.leases l SET (seqs, key_hashes) = (
        SELECT coalesce(array_agg(u.seq), '{}'), CASE WHEN count(u.hash) > 0 THEN array_agg(u.hash) END
        FROM unnest(l.seqs, l.key_hashes) AS u(seq, hash) WHERE u.seq NOT IN (SELECT unnest(moved)))
    WHERE l.token = lease_token;

    -- Other subscribers sleep until the earliest due time that they know of.
    PERFORM @schema@._wake(ARRAY[q], 'auto');
END
$$;

-- Ends leases and gives back what is left in them. Rows that are locked, such as
-- by a frozen handler's transaction, stay for a second more under a token that
-- nobody knows.
CREATE FUNCTION @schema@._reap(q text, tokens bigint[], ended bigint[], moment timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease record;
BEGIN
    FOR lease IN
        SELECT l.token, l.seqs FROM @schema@.leases l
        WHERE l.token = ANY (tokens) AND (l.expires_at <= moment OR l.token = ANY (ended)) IS TRUE FOR UPDATE SKIP LOCKED
    LOOP
        IF NOT EXISTS (SELECT FROM @schema@._rows(q, lease.seqs))
           OR (@schema@._return(q, lease.token, lease.seqs, array_fill('crash'::text, ARRAY[cardinality(lease.seqs)]), NULL, NULL)).locked = '{}'
        THEN
            DELETE FROM @schema@.leases l WHERE l.token = lease.token;
        ELSE
            UPDATE @schema@.leases l SET token = hashtextextended(gen_random_uuid()::text, 0), expires_at = moment + interval '1 second'
            WHERE l.token = lease.token;
        END IF;
    END LOOP;
END
$$;

-- Removes a stopping subscriber's finished leases. Those that _claim checks first are left to it.
CREATE FUNCTION @schema@._end_leases(q text, tokens bigint[], OUT removed bigint) LANGUAGE plpgsql @pinned@ AS $$
BEGIN
    WITH finished AS (DELETE FROM @schema@.leases l WHERE l.token = ANY (tokens) AND NOT l.has_parked RETURNING 1)
    SELECT count(*) INTO removed FROM finished;
    -- Another subscriber may be asleep beside a key that these leases kept from it.
    IF EXISTS (SELECT FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at <= statement_timestamp()) THEN
        PERFORM @schema@._wake(ARRAY[q], 'auto');
    END IF;
END
$$;
