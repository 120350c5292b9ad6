-- What subscribers and administration call. docs/architecture.md has the protocol.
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

-- How far a subscriber has read. Every message behind it is deleted, leased,
-- parked, or due after timer_at, unless its transaction had not ended: such a
-- transaction's rows lie at or after the seq that is noted for it.
CREATE TYPE @schema@._cursor AS (
    seq        bigint,
    open_xids  xid8[],      -- transactions that were running
    open_seqs  bigint[],
    xmax       xid8,        -- transactions from this one on had not ended either
    xmax_seq   bigint,
    timer_at   timestamptz, -- a position in messages_due
    timer_seq  bigint,
    leases_at  timestamptz  -- no lease expires before this
);

-- Where a scan under the calling statement's snapshot must start.
CREATE FUNCTION @schema@._scan_start(c @schema@._cursor) RETURNS TABLE (seq bigint) LANGUAGE sql STABLE AS $$
    SELECT least(c.seq, CASE WHEN pg_snapshot_xmax(pg_current_snapshot()) <> c.xmax THEN c.xmax_seq END, min(o.seq))
    FROM unnest(c.open_xids, c.open_seqs) AS o(xid, seq) WHERE pg_visible_in_snapshot(o.xid, pg_current_snapshot())
$$;

-- The idle subscriber's poll: whether a claim could find work, when the next
-- timer or retry is due, and whether some subscriber holds the gate. Takes no turn.
CREATE FUNCTION @schema@._peek(
    q text, c @schema@._cursor, OUT work boolean, OUT next_due_us bigint, OUT guarded boolean, OUT started text
) LANGUAGE plpgsql @pinned@ AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only; connect to the primary';
    END IF;
    -- Before the read: what was published without a notification has then committed.
    guarded := NOT pg_try_advisory_xact_lock_shared(@schema@._gate(q));
    SELECT NOT s.paused AND coalesce(s.due <= moment OR s.unread IS NOT NULL OR s.expiry <= moment, false),
           CASE WHEN NOT s.paused AND isfinite(s.due) THEN extract(epoch FROM s.due - moment) * 1e6 END
    INTO work, next_due_us
    FROM (SELECT
        EXISTS (SELECT FROM @schema@.paused_queues p WHERE p.queue = q) AS paused,
        (SELECT m.seq FROM @schema@.messages m
         WHERE m.queue = q AND m.seq >= (SELECT f.seq FROM @schema@._scan_start(c) f) ORDER BY m.seq LIMIT 1) AS unread,
        (SELECT l.expires_at FROM @schema@.leases l
         WHERE l.queue = q AND l.expires_at >= c.leases_at ORDER BY l.expires_at LIMIT 1) AS expiry,
        least(
            (SELECT m.due_at FROM @schema@.messages m
             WHERE m.queue = q AND m.due_at >= c.timer_at AND (m.due_at, m.seq) > (c.timer_at, c.timer_seq)
             ORDER BY m.due_at, m.seq LIMIT 1),
            (SELECT w.due_at FROM @schema@.waiting_keys w WHERE w.queue = q ORDER BY w.due_at LIMIT 1)) AS due
        OFFSET 0) s;
    started := extract(epoch FROM pg_postmaster_start_time());
END
$$;

-- Those of the keys that still have a message in a lease other than the ignored ones.
CREATE FUNCTION @schema@._leased_keys(q text, keys text[], since timestamptz, ignored bigint[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    candidates bigint[] := ARRAY(
        SELECT u.seq FROM (
            SELECT unnest(l.seqs) AS seq, unnest(l.key_hashes) AS hash FROM @schema@.leases l
            WHERE l.queue = q AND l.expires_at >= since AND l.key_hashes IS NOT NULL AND l.token <> ALL (ignored)) u
        WHERE (u.hash IN (SELECT hashtext(unnest(keys) COLLATE "C"))) IS TRUE ORDER BY u.seq);
BEGIN
    RETURN ARRAY(SELECT DISTINCT m.key FROM @schema@._rows(q, candidates) m);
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
    blamed bigint[];
    dying  tid[];
    living tid[];
BEGIN
    SELECT l.accused INTO blamed FROM @schema@.leases l WHERE l.token = lease_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    WITH present AS MATERIALIZED (
        SELECT r.tid, r.seq, fates[r.n] IN ('dead', 'hold') AS dies FROM @schema@._rows(q, seqs) r
        WHERE r.returned_by IS DISTINCT FROM lease_token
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

-- Parks the scanned rows of keys that wait, and of the keys in must_park.
-- stopped lists all those keys, and parked the ones whose rows did move.
CREATE FUNCTION @schema@._park(
    q text, seqs bigint[], keys text[], must_park text[], moment timestamptz, OUT stopped text[], OUT parked text[]
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    -- The concatenation leaves the planner only the primary key.
    stopped := ARRAY(
        SELECT k.key FROM (SELECT DISTINCT unnest(keys) AS key) k
        WHERE k.key IS NOT NULL AND (k.key IN (SELECT unnest(must_park))
           OR (SELECT true FROM @schema@.waiting_keys w WHERE w.key = k.key AND w.queue || '' = q)));
    parked := '{}';
    IF stopped = '{}' THEN
        RETURN;
    END IF;
    seqs := ARRAY(SELECT u.seq FROM unnest(seqs, keys) AS u(seq, key) WHERE (u.key IN (SELECT unnest(stopped))) IS TRUE);
    -- A row that a cancel has locked is left for a later claim, and the rest of its key with it.
    WITH present AS MATERIALIZED (
        SELECT r.tid, r.seq, r.key, r.dedup_key IS NOT NULL AS cancellable FROM @schema@._rows(q, seqs) r
    ), free AS MATERIALIZED (
        SELECT m.seq FROM @schema@.messages m WHERE m.ctid = ANY (ARRAY(SELECT p.tid FROM present p WHERE p.cancellable))
        FOR UPDATE SKIP LOCKED
    ), moved AS (
        UPDATE @schema@.messages m SET parked = true WHERE m.ctid = ANY (ARRAY(
            SELECT p.tid FROM present p WHERE p.key NOT IN (
                SELECT c.key FROM present c WHERE c.cancellable AND c.seq NOT IN (SELECT f.seq FROM free f))))
        RETURNING m.key, m.seq
    ), heads AS MATERIALIZED (
        SELECT p.key, min(p.seq) AS seq FROM moved p GROUP BY p.key
    ), waiting AS (
        INSERT INTO @schema@.waiting_keys AS w (queue, key, due_at, from_seq)
        SELECT q, h.key, moment, h.seq FROM heads h
        ON CONFLICT ON CONSTRAINT waiting_keys_pkey DO UPDATE SET from_seq = excluded.from_seq WHERE excluded.from_seq < w.from_seq
    )
    SELECT ARRAY(SELECT h.key FROM heads h) INTO parked;
END
$$;

-- The parked messages of a key from from_seq on, in order. The range on key
-- keeps it in the sort order, which only messages_parked can give.
CREATE FUNCTION @schema@._parked_run(q text, k text, from_seq bigint, most integer)
RETURNS TABLE (seq bigint, size integer) LANGUAGE sql STABLE AS $$
    SELECT m.seq, octet_length(m.payload) + coalesce(pg_column_size(m.headers), 0) FROM @schema@.messages m
    WHERE m.parked AND m.queue = q AND m.key >= k AND m.key <= k AND m.seq >= from_seq ORDER BY m.key, m.seq LIMIT most
$$;

-- Leases up to max_count messages and max_bytes (but at least one message) under
-- lease_token, from three sources: due timers, the parked runs of waiting keys,
-- and the scan from the cursor. Returns no payloads, so that a slow client never
-- holds the turn: _fetch reads them after the commit.
CREATE FUNCTION @schema@._claim(
    q text, c @schema@._cursor, lease_token bigint, lease_us bigint, max_count integer, max_bytes bigint,
    max_scan integer,
    mine bigint[],     -- the caller's leases; it may extend the runs of their keys
    ended bigint[],    -- its leases that have nothing left
    stalled text[],    -- its keys that must not be extended
    impatient boolean, -- park what others' leases block, rather than come back to it
    look_ahead boolean, -- pass over waiting keys without parking them, and leave the cursor where it is
    OUT more boolean,    -- another claim would make progress at once
    OUT blocked boolean, -- rows were passed over
    OUT parking boolean, -- rows were parked
    OUT waiting boolean, -- a waiting key is due
    OUT next_due_us bigint,
    -- The rest make up the next cursor.
    OUT next_seq bigint, OUT top_seq bigint, OUT snapshot text, OUT next_xid bigint,
    OUT timer_at text, OUT timer_seq bigint, OUT leases_at text, OUT started text
) LANGUAGE plpgsql @pinned@ SET lock_timeout = '10s' SET datestyle = 'ISO' AS $$
#variable_conflict use_variable
DECLARE
    moment timestamptz := @schema@._take_turn(q);
    own    bigint[] := mine || ended;
    s      record;
    -- Scanned rows that may be leased.
    seqs bigint[];  keys text[];  sizes integer[];
    -- Due timers.
    timer_seqs bigint[] := '{}';  timer_dues timestamptz[];  timer_sizes integer[];
    -- Parked runs, and the waiting keys that they were asked from.
    run_seqs bigint[] := '{}';  run_keys text[];  run_sizes integer[];
    due_keys text[];  served text[] := '{}';
    busy text[] := '{}';  stopped text[];  parked text[];
    spare integer;  quota integer;  total integer;  cut integer;  before_scan integer;
BEGIN
    -- One statement, so that the cursor, the rows and the snapshot agree. It comes
    -- before any write: until then age() counts from the next transaction id.
    -- One scan covers a bounded range of seq, however few rows in it qualify.
    WITH live AS MATERIALIZED (
        SELECT l.token, l.expires_at, l.last_seq, l.seqs, l.has_parked, l.key_hashes IS NOT NULL AS keyed
        FROM @schema@.leases l WHERE l.queue = q AND l.expires_at >= c.leases_at
    ), span AS MATERIALIZED (
        SELECT f.seq AS start,
               EXISTS (SELECT FROM @schema@.paused_queues p WHERE p.queue = q) AS paused,
               (SELECT m.seq FROM @schema@.messages m WHERE m.queue = q AND m.seq >= f.seq ORDER BY m.seq LIMIT 1) AS first
        FROM @schema@._scan_start(c) f
    )
    SELECT span.*, scanned.*, held.*,
           (SELECT m.seq FROM @schema@.messages m WHERE m.queue = q AND m.seq >= span.first ORDER BY m.seq DESC LIMIT 1) AS top,
           (SELECT m.due_at FROM @schema@.messages m
            WHERE m.queue = q AND m.due_at >= c.timer_at AND (m.due_at, m.seq) > (c.timer_at, c.timer_seq)
            ORDER BY m.due_at, m.seq LIMIT 1) AS timer_due,
           (SELECT w.due_at FROM @schema@.waiting_keys w WHERE w.queue = q ORDER BY w.due_at LIMIT 1) AS key_due,
           pg_current_snapshot()::text AS snapshot,
           pg_snapshot_xmax(pg_current_snapshot())::text::bigint + age(xid(pg_snapshot_xmax(pg_current_snapshot()))) AS next_xid
    INTO s
    FROM span, LATERAL (
        SELECT coalesce(array_agg(r.seq), '{}') AS seqs, array_agg(r.key) AS keys, array_agg(r.size) AS sizes,
               sum(r.size) AS bytes, count(r.key) > 0 AS keyed, bool_or(r.cancellable) AS cancellable
        FROM (
            SELECT m.seq, m.key, octet_length(m.payload) + coalesce(pg_column_size(m.headers), 0) AS size,
                   m.dedup_key IS NOT NULL AS cancellable
            FROM @schema@.messages m
            WHERE NOT span.paused AND m.queue = q AND m.seq >= span.first AND m.seq < span.first + 1000000
              AND NOT m.parked AND (m.due_at IS NULL OR m.due_at <= moment)
              AND (NOT look_ahead OR m.key IS NULL
                   OR m.key NOT IN (SELECT w.key FROM @schema@.waiting_keys w WHERE w.queue = q LIMIT 100000))
              AND m.seq NOT IN (SELECT unnest(l.seqs) FROM live l WHERE l.last_seq >= (SELECT p.first FROM span p))
            ORDER BY m.seq LIMIT max_scan) r
    ) scanned, (
        SELECT min(l.expires_at) AS expiry, bool_or(l.keyed AND l.token <> ALL (own)) AS contended,
               -- An ended lease with parked rows is checked like an expired one:
               -- if a crash undid its deletes, nothing else would find them again.
               array_agg(l.token) FILTER (
                   WHERE CASE WHEN l.token = ANY (ended) THEN l.has_parked ELSE l.expires_at <= moment AND l.token <> ALL (mine) END
               ) AS expired
        FROM live l
    ) held;

    seqs := s.seqs;  keys := s.keys;  sizes := s.sizes;
    snapshot := s.snapshot;  next_xid := s.next_xid;  top_seq := coalesce(s.top, -1);
    started := extract(epoch FROM pg_postmaster_start_time());
    leases_at := least(s.expiry, moment);
    timer_at := c.timer_at;  timer_seq := c.timer_seq;
    next_seq := CASE
        WHEN s.paused OR look_ahead OR s.first IS NULL THEN s.start
        WHEN cardinality(seqs) = max_scan THEN seqs[max_scan] + 1
        ELSE least(s.top + 1, s.first + 1000000) END;
    more := NOT s.paused AND coalesce(next_seq <= s.top, false);
    blocked := false;  parking := false;
    waiting := NOT s.paused AND coalesce(s.key_due <= moment, false);

    IF s.keyed AND (s.contended OR s.key_due IS NOT NULL OR stalled <> '{}') THEN
        IF s.contended THEN
            busy := @schema@._leased_keys(q, keys, c.leases_at, own);
        END IF;
        SELECT p.stopped, p.parked INTO stopped, parked
        FROM @schema@._park(q, seqs, keys, CASE WHEN impatient THEN stalled || busy ELSE stalled END, moment) p;
        stopped := stopped || busy;
        parking := parked <> '{}';
        IF parking AND busy <> '{}' THEN
            -- Whoever holds these keys must learn that they wait.
            PERFORM @schema@._wake(ARRAY[q], 'auto');
        END IF;
        IF stopped <> '{}' THEN
            SELECT coalesce(array_agg(u.seq) FILTER (WHERE u.free), '{}'), array_agg(u.key) FILTER (WHERE u.free),
                   array_agg(u.size) FILTER (WHERE u.free), least(next_seq, min(u.seq) FILTER (WHERE u.passed)), bool_or(u.passed)
            INTO seqs, keys, sizes, next_seq, blocked
            FROM (SELECT v.*, v.key IS NULL OR v.key NOT IN (SELECT unnest(stopped)) AS free,
                         coalesce(v.key IN (SELECT unnest(stopped)) AND v.key NOT IN (SELECT unnest(parked)), false) AS passed
                  FROM unnest(seqs, keys, sizes) AS v(seq, key, size)) u;
            more := more AND (parking OR look_ahead OR seqs <> '{}');
        END IF;
    END IF;

    -- Timers and waiting keys go first, but leave half the lease to the scan.
    spare := max_count - least(cardinality(seqs), max_count / 2);
    IF NOT s.paused AND s.timer_due <= moment THEN
        quota := spare - CASE WHEN waiting THEN spare / 2 ELSE 0 END;
        -- Due timers ahead of the scan's start are the scan's to find.
        SELECT coalesce(array_agg(r.seq), '{}'), array_agg(r.due_at), array_agg(r.size) INTO timer_seqs, timer_dues, timer_sizes
        FROM (
            SELECT m.seq, m.due_at, octet_length(m.payload) + coalesce(pg_column_size(m.headers), 0) AS size
            FROM @schema@.messages m
            WHERE m.queue = q AND m.due_at BETWEEN c.timer_at AND moment AND (m.due_at, m.seq) > (c.timer_at, c.timer_seq)
              AND m.seq < s.start
              AND m.seq NOT IN (SELECT unnest(l.seqs) FROM @schema@.leases l WHERE l.queue = q AND l.expires_at >= c.leases_at)
            ORDER BY m.due_at, m.seq LIMIT quota) r;
        IF cardinality(timer_seqs) = quota THEN
            timer_at := timer_dues[quota];  timer_seq := timer_seqs[quota];  more := true;
        ELSE
            timer_at := moment;  timer_seq := 9223372036854775807;
        END IF;
        spare := spare - cardinality(timer_seqs);
    END IF;

    IF waiting AND spare > 0 THEN
        due_keys := ARRAY(
            SELECT w.key FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at <= moment ORDER BY w.due_at LIMIT spare + 1000);
        busy := @schema@._leased_keys(q, due_keys, c.leases_at, ended) || stalled;
        served := ARRAY(SELECT k FROM unnest(due_keys) k WHERE k NOT IN (SELECT unnest(busy)));
        more := more OR cardinality(served) > spare;
        served := served[1:spare];
        IF cardinality(due_keys) = spare + 1000 THEN
            -- Busy keys go to the back, or they would hide the keys behind them.
            UPDATE @schema@.waiting_keys w SET due_at = moment
            WHERE w.key = ANY (busy) AND w.queue || '' = q AND w.due_at + interval '0' < moment;
            blocked := true;
        END IF;
        quota := spare / greatest(cardinality(served), 1);
        SELECT coalesce(array_agg(r.seq), '{}'), array_agg(w.key), array_agg(r.size) INTO run_seqs, run_keys, run_sizes
        FROM @schema@.waiting_keys w, @schema@._parked_run(q, w.key, w.from_seq, quota) r
        WHERE w.key = ANY (served) AND w.queue || '' = q;
    END IF;

    -- Cut the candidates to the limits. Each source keeps a prefix, and its
    -- position goes back to the first row that was cut.
    before_scan := cardinality(timer_seqs) + cardinality(run_seqs);
    total := before_scan + cardinality(seqs);
    IF before_scan > 0 OR total > max_count OR s.bytes > max_bytes THEN
        seqs := timer_seqs || run_seqs || seqs;
        keys := array_fill(NULL::text, ARRAY[cardinality(timer_seqs)]) || run_keys || keys;
        sizes := timer_sizes || run_sizes || sizes;
        SELECT greatest(count(*), 1) INTO cut
        FROM (SELECT sum(u.size) OVER (ROWS UNBOUNDED PRECEDING) AS bytes FROM unnest(sizes[1:max_count]) AS u(size)) r
        WHERE r.bytes <= max_bytes;
        IF cut < total THEN
            more := true;
            next_seq := least(next_seq, seqs[greatest(cut, before_scan) + 1]);
            IF cut < cardinality(timer_seqs) THEN
                timer_at := timer_dues[cut];  timer_seq := timer_seqs[cut];
            END IF;
            seqs := seqs[1:cut];  keys := keys[1:cut];
        END IF;
    END IF;

    IF served <> '{}' THEN
        -- A served key goes to the back, and stops waiting when nothing of it is left parked.
        WITH leased AS MATERIALIZED (
            SELECT coalesce(jsonb_object_agg(r.key, r.seq), '{}') AS last FROM (
                SELECT u.key, max(u.seq) AS seq FROM unnest(seqs[1:before_scan], keys[1:before_scan]) AS u(seq, key)
                WHERE u.key IS NOT NULL GROUP BY u.key) r
        ), rest AS MATERIALIZED (
            SELECT coalesce(jsonb_object_agg(w.key, r.seq), '{}') AS first
            FROM @schema@.waiting_keys w,
                 @schema@._parked_run(q, w.key, coalesce(((SELECT x.last FROM leased x) ->> w.key)::bigint + 1, w.from_seq), 1) r
            WHERE w.key = ANY (served) AND w.queue || '' = q
        ), drained AS (
            DELETE FROM @schema@.waiting_keys w
            WHERE w.key = ANY (served) AND w.queue || '' = q AND NOT jsonb_exists((SELECT x.first FROM rest x), w.key)
        )
        UPDATE @schema@.waiting_keys w SET due_at = moment, from_seq = ((SELECT x.first FROM rest x) ->> w.key)::bigint
        WHERE w.key = ANY (served) AND w.queue || '' = q AND jsonb_exists((SELECT x.first FROM rest x), w.key);
    END IF;
    IF before_scan > 0 THEN
        SELECT array_agg(u.seq ORDER BY u.seq), array_agg(u.key ORDER BY u.seq) INTO seqs, keys FROM unnest(seqs, keys) AS u(seq, key);
    END IF;

    IF seqs <> '{}' OR ended <> '{}' THEN
        WITH finished AS (
            DELETE FROM @schema@.leases l WHERE l.token = ANY (ended) AND NOT l.has_parked
        )
        INSERT INTO @schema@.leases (token, expires_at, last_seq, has_parked, queue, seqs, key_hashes)
        SELECT lease_token, moment + lease_us * interval '1 microsecond', seqs[cardinality(seqs)], run_seqs <> '{}', q, seqs,
               CASE WHEN s.keyed OR run_seqs <> '{}' THEN ARRAY(SELECT hashtext(unnest(keys) COLLATE "C")) END
        WHERE seqs <> '{}';
    END IF;
    IF s.cancellable OR before_scan > 0 THEN
        -- The mark settles the race with a cancel. _fetch reports a row that could not be marked.
        UPDATE @schema@.messages m SET taken = true WHERE m.ctid = ANY (ARRAY(
            SELECT f.ctid FROM @schema@.messages f
            WHERE f.ctid = ANY (ARRAY(SELECT r.tid FROM @schema@._rows(q, seqs) r WHERE r.dedup_key IS NOT NULL))
            FOR UPDATE SKIP LOCKED));
    END IF;
    IF s.expired IS NOT NULL THEN
        PERFORM @schema@._reap(q, s.expired, ended, moment);
        more := more OR NOT s.paused AND NOT s.expired <@ ended;
    END IF;

    IF NOT s.paused THEN
        IF s.timer_due <= moment OR waiting THEN
            SELECT (SELECT m.due_at FROM @schema@.messages m WHERE m.queue = q AND m.due_at > moment ORDER BY m.due_at LIMIT 1),
                   (SELECT w.due_at FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at > moment ORDER BY w.due_at LIMIT 1)
            INTO s.timer_due, s.key_due;
        END IF;
        next_due_us := extract(epoch FROM nullif(least(s.timer_due, s.key_due), 'infinity') - clock_timestamp()) * 1e6;
    END IF;
    -- Rows parked just now may be free to run by the next claim.
    waiting := waiting OR parking;
END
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

-- Removes a stopping subscriber's finished leases. Those that _claim checks first are left to it.
CREATE FUNCTION @schema@._end_leases(tokens bigint[], OUT removed bigint) LANGUAGE plpgsql @pinned@ AS $$
BEGIN
    WITH finished AS (DELETE FROM @schema@.leases l WHERE l.token = ANY (tokens) AND NOT l.has_parked RETURNING 1)
    SELECT count(*) INTO removed FROM finished;
END
$$;

-- Whether the queue holds anything but timers that are not due and keys that a dead letter holds.
CREATE FUNCTION @schema@._has_backlog(q text, OUT found_any boolean, OUT paused boolean) LANGUAGE plpgsql @pinned@ AS $$
BEGIN
    SELECT EXISTS (SELECT FROM @schema@.paused_queues p WHERE p.queue = q), EXISTS (
        SELECT FROM @schema@.messages m
        WHERE m.queue = q AND (m.due_at IS NULL OR m.due_at <= statement_timestamp() OR m.returned_by IS NOT NULL)
          AND (SELECT isfinite(w.due_at) FROM @schema@.waiting_keys w WHERE w.key = m.key AND w.queue || '' = q) IS NOT FALSE)
    INTO paused, found_any;
END
$$;

-- Removes dead letters, and with redrive puts them back in their queue. One that
-- holds its key goes first in that key, and the others go to the back. Returns how many.
CREATE FUNCTION @schema@._exhume(q text, seqs bigint[], redrive boolean) RETURNS bigint LANGUAGE plpgsql @pinned@ AS $$
DECLARE
    moment  timestamptz := @schema@._take_turn(q);
    xact    xid8 := pg_current_xact_id(); -- before any seq is drawn, as in _publish
    counter regclass := (quote_ident(@name@) || '.message_order')::regclass;
    removed bigint;
BEGIN
    WITH gone AS (
        DELETE FROM @schema@.dead_letters d WHERE d.ctid = ANY (ARRAY(
            SELECT (SELECT x.ctid FROM @schema@.dead_letters x WHERE x.queue = q AND x.seq = s) FROM unnest(seqs) s))
        RETURNING d.*
    ), revived AS (
        INSERT INTO @schema@.messages (seq, created_at, parked, queue, id, key, subject, headers, payload)
        SELECT CASE WHEN g.holds_key THEN g.seq ELSE nextval(counter) END, g.created_at, g.holds_key,
               q, g.id, g.key, g.subject, g.headers, g.payload
        FROM (SELECT * FROM gone ORDER BY gone.seq) g WHERE redrive
    ), freed AS (
        INSERT INTO @schema@.waiting_keys AS w (queue, key, due_at, from_seq)
        SELECT q, g.key, moment, min(g.seq) FROM gone g WHERE g.holds_key GROUP BY g.key
        ON CONFLICT (key, queue) DO UPDATE SET due_at = moment, from_seq = least(w.from_seq, excluded.from_seq)
    )
    SELECT count(*) INTO removed FROM gone;
    PERFORM @schema@._wake(ARRAY[q], 'auto');
    RETURN removed;
END
$$;

-- Deletes the unleased messages among the next `most` with seq in (after, upto].
-- last is where to go on from, and null at the end.
CREATE FUNCTION @schema@._purge(q text, after bigint, upto bigint, most integer, OUT removed bigint, OUT last bigint)
LANGUAGE plpgsql @pinned@ AS $$
DECLARE
    moment timestamptz := @schema@._take_turn(q);
    seqs   bigint[] := ARRAY(
        SELECT m.seq FROM @schema@.messages m WHERE m.queue = q AND m.seq > after AND m.seq <= upto ORDER BY m.seq LIMIT most);
BEGIN
    last := seqs[cardinality(seqs)];
    WITH gone AS (
        DELETE FROM @schema@.messages m WHERE m.ctid = ANY (ARRAY(
            SELECT f.ctid FROM @schema@.messages f
            WHERE f.ctid = ANY (ARRAY(SELECT r.tid FROM @schema@._rows(q, seqs) r))
              AND f.seq NOT IN (SELECT unnest(l.seqs) FROM @schema@.leases l WHERE l.queue = q)
            FOR UPDATE SKIP LOCKED))
        RETURNING m.key, m.parked
    ), freed AS (
        -- A purged key need not wait out its backoff. A held one stays held.
        UPDATE @schema@.waiting_keys w SET due_at = moment
        WHERE w.key = ANY (ARRAY(SELECT g.key FROM gone g WHERE g.parked)) AND w.queue || '' = q AND isfinite(w.due_at)
    )
    SELECT count(*) INTO removed FROM gone;
END
$$;
