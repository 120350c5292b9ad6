-- Finding work.

-- A cursor means nothing to another server, or once the clock has stepped back.
CREATE OR REPLACE FUNCTION @schema@._is_current(c @schema@._cursor) RETURNS boolean LANGUAGE sql AS $$
    SELECT coalesce(c.started_at = pg_postmaster_start_time() AND c.read_at <= clock_timestamp(), false)
$$;

-- Where a scan under the calling statement's snapshot must start.
CREATE OR REPLACE FUNCTION @schema@._scan_start(c @schema@._cursor) RETURNS TABLE (seq bigint) LANGUAGE sql STABLE AS $$
    SELECT least(c.seq, CASE WHEN pg_snapshot_xmax(pg_current_snapshot()) <> c.xmax THEN c.xmax_seq END, min(o.seq))
    FROM unnest(c.open_xids, c.open_seqs) AS o(xid, seq) WHERE pg_visible_in_snapshot(o.xid, pg_current_snapshot())
$$;

-- The idle subscriber's poll: whether a claim could find work, when the next
-- timer or retry is due, and whether some subscriber holds the gate. Takes no turn.
CREATE OR REPLACE FUNCTION @schema@._peek(
    q text, c @schema@._cursor, OUT work boolean, OUT next_due_us bigint, OUT guarded boolean
) LANGUAGE plpgsql @pinned@ AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only; connect to the primary';
    END IF;
    IF row_security_active(quote_ident(@name@) || '.messages') THEN
        PERFORM @schema@._refuse_hidden_rows(q);
    END IF;
    -- Before the read: what was published without a notification has then committed.
    guarded := NOT pg_try_advisory_xact_lock_shared(@schema@._wake_lock(q));
    SELECT NOT s.paused AND coalesce(s.due <= moment OR s.unread OR s.expiry <= moment, false) OR NOT @schema@._is_current(c),
           CASE WHEN NOT s.paused AND isfinite(s.due) THEN extract(epoch FROM s.due - moment) * 1e6 END
    INTO work, next_due_us
    FROM (SELECT
        EXISTS (SELECT FROM @schema@.paused_queues p WHERE p.queue = q) AS paused,
        -- Going back is left to a claim, which moves the cursor and so does it once.
        (SELECT f.seq < c.seq FROM @schema@._scan_start(c) f)
        OR (SELECT true FROM @schema@.messages m WHERE m.queue = q AND m.seq >= c.seq ORDER BY m.seq LIMIT 1) AS unread,
        (SELECT l.expires_at FROM @schema@.leases l
         WHERE l.queue = q AND l.expires_at >= c.leases_at ORDER BY l.expires_at LIMIT 1) AS expiry,
        least(
            (SELECT m.due_at FROM @schema@.messages m
             WHERE m.queue = q AND m.due_at >= c.timer_at AND (m.due_at, m.seq) > (c.timer_at, c.timer_seq)
             ORDER BY m.due_at, m.seq LIMIT 1),
            (SELECT w.due_at FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at >= c.keys_at ORDER BY w.due_at LIMIT 1)) AS due
        OFFSET 0) s;
END
$$;

-- Whether the queue holds anything but timers that are not due and keys that a dead letter holds.
CREATE OR REPLACE FUNCTION @schema@._has_backlog(q text, OUT found_any boolean, OUT paused boolean) LANGUAGE plpgsql @pinned@ AS $$
BEGIN
    IF row_security_active(quote_ident(@name@) || '.messages') THEN
        PERFORM @schema@._refuse_hidden_rows(q);
    END IF;
    SELECT EXISTS (SELECT FROM @schema@.paused_queues p WHERE p.queue = q), EXISTS (
        SELECT FROM @schema@.messages m
        WHERE m.queue = q AND (m.due_at IS NULL OR m.due_at <= statement_timestamp() OR m.returned_by IS NOT NULL)
          AND (SELECT isfinite(w.due_at) FROM @schema@.waiting_keys w WHERE w.key = m.key AND w.queue || '' = q) IS NOT FALSE)
    INTO paused, found_any;
END
$$;

-- Leases up to max_count messages and max_bytes (but at least one message) under
-- lease_token, from three sources: due timers, the parked runs of waiting keys,
-- and the scan from the cursor. Returns no payloads, so that a slow client never
-- holds the turn: _fetch reads them after the commit.
CREATE OR REPLACE FUNCTION @schema@._claim(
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
    OUT restarted boolean, OUT next_seq bigint, OUT top_seq bigint, OUT snapshot text, OUT next_xid bigint,
    OUT timer_at text, OUT timer_seq bigint, OUT leases_at text, OUT keys_at text, OUT read_at text, OUT started_at text
) LANGUAGE plpgsql @pinned@ SET lock_timeout = '10s' SET datestyle = 'ISO' AS $$
#variable_conflict use_variable
DECLARE
    moment timestamptz := @schema@._lock_queue(q);
    own    bigint[] := mine || ended;
    s      record;
    -- Scanned rows that may be leased.
    seqs bigint[];  keys text[];  sizes integer[];
    -- Due timers.
    timer_seqs bigint[] := '{}';  timer_dues timestamptz[];  timer_sizes integer[];
    -- Parked runs, and the waiting keys that they were asked from.
    run_seqs bigint[] := '{}';  run_keys text[];  run_sizes integer[];
    served text[] := '{}';
    busy text[] := '{}';  stopped text[];  parked text[];
    spare integer;  quota integer;  total integer;  cut integer;  before_scan integer;
BEGIN
    restarted := NOT @schema@._is_current(c);
    IF restarted THEN
        c := ROW(0, '{}', '{}', '1', 0, '-infinity', 0, '-infinity', '-infinity', NULL, NULL)::@schema@._cursor;
    END IF;
    -- This commit flushes the log, so that no message leaves that a crash could still undo.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;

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
           (SELECT w.due_at FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at >= c.keys_at ORDER BY w.due_at LIMIT 1) AS key_due,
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
                   OR m.key NOT IN (SELECT w.key FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at >= c.keys_at LIMIT 100000))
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
    read_at := moment;  started_at := pg_postmaster_start_time();
    -- The margin covers a step of the clock that is too small for _is_current to see.
    leases_at := least(s.expiry, moment);  keys_at := least(s.key_due, moment - interval '5 seconds');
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
        SELECT r.seqs, r.keys, r.sizes, r.served, more OR r.more, blocked OR r.crowded
        INTO run_seqs, run_keys, run_sizes, served, more, blocked
        FROM @schema@._due_runs(q, spare, moment, c.keys_at, c.leases_at, ended, stalled) r;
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
        PERFORM @schema@._advance_keys(q, served, seqs[1:before_scan], keys[1:before_scan], moment);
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
        PERFORM @schema@._mark_taken(q, seqs);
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

-- The short way for a subscriber that is woken with empty hands. If all there is
-- to do is one small new message, it leases that and returns it as _fetch would.
-- Otherwise it changes nothing and returns no row, and _claim must follow. The
-- cursor stays, and so do the ended leases.
CREATE OR REPLACE FUNCTION @schema@._claim_lone(q text, c @schema@._cursor, lease_token bigint, lease_us bigint, ended bigint[])
RETURNS TABLE (
    seq bigint, created_at timestamptz, attempts integer, crashes integer, contested boolean,
    id text, key text, subject text, headers text, payload bytea,
    next_due_us bigint,
    far boolean -- the scan may have passed many deleted rows, so the cursor should move
) LANGUAGE plpgsql @pinned@ SET lock_timeout = '10s' AS $$
DECLARE
    moment timestamptz := @schema@._lock_queue(q);
BEGIN
    RETURN QUERY
    WITH lone AS (
        SELECT m.seq, m.created_at, m.attempts, m.crashes, false, m.id, m.key, m.subject, m.headers::text, m.payload,
               (date_part('epoch', nullif(next.due, 'infinity') - moment) * 1e6)::bigint, m.seq - f.seq > 10000
        FROM @schema@._scan_start(c) f,
             LATERAL (SELECT x.*, lead(x.seq) OVER (ORDER BY x.seq) AS follower FROM @schema@.messages x
                      WHERE x.queue = q AND x.seq >= f.seq ORDER BY x.seq LIMIT 1) m,
             (SELECT least(
                (SELECT t.due_at FROM @schema@.messages t
                 WHERE t.queue = q AND t.due_at >= c.timer_at AND (t.due_at, t.seq) > (c.timer_at, c.timer_seq)
                 ORDER BY t.due_at, t.seq LIMIT 1),
                (SELECT w.due_at FROM @schema@.waiting_keys w WHERE w.queue = q AND w.due_at >= c.keys_at ORDER BY w.due_at LIMIT 1)
              ) AS due OFFSET 0) next
        WHERE @schema@._is_current(c) AND current_setting('synchronous_commit') <> 'off'
          AND m.follower IS NULL AND m.due_at IS NULL AND m.dedup_key IS NULL
          -- This much fits the server's send buffer, so a client that stops reading holds no lock.
          AND octet_length(m.payload) + coalesce(octet_length(m.headers::text), 0) <= 4096
          AND (next.due <= moment) IS NOT TRUE
          AND NOT EXISTS (SELECT FROM @schema@.paused_queues p WHERE p.queue = q)
          AND (m.key IS NULL OR (SELECT true FROM @schema@.waiting_keys w WHERE w.key = m.key AND w.queue || '' = q) IS NULL)
          AND NOT EXISTS (
              SELECT FROM @schema@.leases l WHERE l.queue = q AND l.expires_at >= c.leases_at
              AND (l.expires_at <= moment OR l.last_seq >= m.seq OR hashtext(m.key) = ANY (l.key_hashes) AND l.token <> ALL (ended)))
    ), leased AS (
        INSERT INTO @schema@.leases (token, expires_at, last_seq, has_parked, queue, seqs, key_hashes)
        SELECT lease_token, moment + lease_us * interval '1 microsecond', m.seq, false, q, ARRAY[m.seq],
               CASE WHEN m.key IS NOT NULL THEN ARRAY[hashtext(m.key)] END
        FROM lone m
    )
    SELECT * FROM lone;
END
$$;
