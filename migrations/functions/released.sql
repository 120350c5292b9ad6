-- What released programs call by an earlier name. They keep running while the
-- schema is upgraded, so these signatures stay. New code calls none of them.

CREATE OR REPLACE FUNCTION @schema@._take_turn(queue text) RETURNS timestamptz LANGUAGE sql AS $$
    SELECT @schema@._lock_queue(queue)
$$;

CREATE OR REPLACE FUNCTION @schema@._gate(queue text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT @schema@._wake_lock(queue)
$$;

CREATE OR REPLACE FUNCTION @schema@._exhume(q text, seqs bigint[], redrive boolean) RETURNS bigint LANGUAGE sql AS $$
    SELECT @schema@._remove_dead(q, seqs, redrive)
$$;

CREATE OR REPLACE FUNCTION @schema@._rows(q text, seqs bigint[]) RETURNS TABLE (
    n integer, tid tid, seq bigint, created_at timestamptz, returned_by bigint, attempts integer, crashes integer, taken boolean,
    id text, key text, subject text, dedup_key text, headers jsonb, payload bytea
) LANGUAGE sql STABLE AS $$
    SELECT m.n, m.tid, m.seq, m.created_at, m.returned_by, m.attempts, m.crashes, m.taken, m.id, m.key, m.subject, m.dedup_key, m.headers, m.payload
    FROM @schema@._find(q, seqs) m
$$;

CREATE OR REPLACE FUNCTION @schema@._fetch(q text, lease_token bigint) RETURNS TABLE (
    seq bigint, created_at timestamptz, attempts integer, crashes integer, contested boolean,
    id text, key text, subject text, headers text, payload bytea
) LANGUAGE sql STABLE AS $$
    SELECT m.seq, m.created_at, m.attempts, m.crashes, m.contested, m.id, m.key, m.subject, m.headers, m.payload
    FROM @schema@._read_lease(q, lease_token) m
$$;
