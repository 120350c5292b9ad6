-- Storing messages. A name that starts with an underscore is for Postern's own use.

-- Stores messages that the caller has already checked, and returns the 1-based
-- positions of those that every destination queue held already. The arrays are
-- parallel. Only the first three are needed; a null array or element means unset.
CREATE OR REPLACE FUNCTION @schema@._publish(
    queues text[], ids text[], payloads bytea[], keys text[], subjects text[], header_sets text[],
    delays_us bigint[], deliver_ats timestamptz[], dedup_keys text[], wake text
) RETURNS integer[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    -- Subscribers find late commits by transaction id, so the id must be
    -- assigned before any seq is drawn.
    xact       xid8 := pg_current_xact_id();
    moment     timestamptz := clock_timestamp();
    dues       timestamptz[];
    duplicates integer[] := '{}';
    counter    regclass;
    left_out   record; -- the copies that were not stored, as parallel arrays
BEGIN
    IF delays_us IS NOT NULL OR deliver_ats IS NOT NULL THEN
        dues := ARRAY(
            SELECT CASE WHEN u.key IS NULL THEN
                nullif(greatest(coalesce(u.deliver_at, moment + u.delay_us * interval '1 microsecond'), moment), moment) END
            FROM unnest(keys, delays_us, deliver_ats) AS u(key, delay_us, deliver_at));
    END IF;

    -- Most calls have no deduplication key and no binding, and many have one message.
    IF dedup_keys IS NULL THEN
        IF cardinality(queues) = 1 THEN
            INSERT INTO @schema@.messages (created_at, queue, id, payload, key, subject, headers, due_at)
            SELECT moment, queues[1], ids[1], payloads[1], keys[1], subjects[1], header_sets[1]::jsonb, dues[1]
            WHERE NOT EXISTS (SELECT FROM @schema@.bindings b WHERE b.source = queues[1]);
        ELSE
            INSERT INTO @schema@.messages (created_at, queue, id, payload, key, subject, headers, due_at)
            SELECT moment, unnest(queues), unnest(ids), unnest(payloads), unnest(keys), unnest(subjects),
                   unnest(header_sets)::jsonb, unnest(dues)
            WHERE NOT EXISTS (SELECT FROM @schema@.bindings b WHERE b.source = ANY (queues));
        END IF;
        IF FOUND THEN
            -- Unlike PERFORM, an expression starts no executor.
            RETURN CASE WHEN @schema@._wake(queues, wake) IS NOT NULL THEN duplicates END;
        END IF;
    END IF;

    -- Rows are numbered in the caller's order but inserted in the order of their
    -- deduplication keys, so that two batches cannot deadlock. Payloads stay out of both sorts.
    counter := (quote_ident(@name@) || '.message_order')::regclass;
    WITH routed AS MATERIALIZED (
        SELECT nextval(counter) AS seq, r.* FROM (
            SELECT u.n::integer, d.queue, u.dedup_key, cardinality(bound.queues) AS copies,
                   CASE WHEN d.queue = u.queue THEN u.subject ELSE coalesce(u.subject, u.queue) END AS subject
            FROM unnest(queues, subjects, dedup_keys) WITH ORDINALITY AS u(queue, subject, dedup_key, n),
            LATERAL (
                SELECT array_agg(DISTINCT b.target) || CASE WHEN bool_or(b.move) THEN '{}' ELSE ARRAY[u.queue] END AS queues
                FROM @schema@.bindings b WHERE b.source = u.queue AND coalesce(u.subject, u.queue) ~ b.regex) bound,
            unnest(bound.queues) AS d(queue)
            ORDER BY u.n) r
    ), stored AS (
        INSERT INTO @schema@.messages AS m (seq, created_at, queue, id, payload, key, subject, headers, due_at, dedup_key)
        SELECT r.seq, moment, r.queue, ids[r.n], payloads[r.n], keys[r.n], r.subject, header_sets[r.n]::jsonb, dues[r.n], r.dedup_key
        FROM (SELECT * FROM routed o ORDER BY o.dedup_key COLLATE "C", o.queue, o.seq) r
        ON CONFLICT (dedup_key, queue) WHERE dedup_key IS NOT NULL DO NOTHING
        RETURNING m.seq, m.queue
    )
    SELECT ARRAY(SELECT DISTINCT s.queue FROM stored s) AS woken, array_agg(r.n) AS ns, array_agg(r.copies) AS copies,
           array_agg(r.seq) AS seqs, array_agg(r.queue) AS queues, array_agg(r.subject) AS subjects, array_agg(r.dedup_key) AS dedup_keys
    INTO left_out FROM routed r WHERE r.dedup_key IS NOT NULL AND r.seq NOT IN (SELECT s.seq FROM stored s);
    queues := left_out.woken;

    IF left_out.ns IS NOT NULL THEN
        DECLARE
            ns integer[] := left_out.ns;
            i  integer;
        BEGIN
            FOREACH i IN ARRAY @schema@._hold_back(left_out.queues, left_out.dedup_keys) LOOP
                IF @schema@._replace_gone(left_out.seqs[i], moment, left_out.queues[i], ids[ns[i]], payloads[ns[i]], keys[ns[i]],
                                          left_out.subjects[i], header_sets[ns[i]]::jsonb, dues[ns[i]], left_out.dedup_keys[i]) THEN
                    queues := queues || left_out.queues[i];
                    ns[i] := NULL;
                END IF;
            END LOOP;
            duplicates := ARRAY(
                SELECT u.n FROM unnest(ns, left_out.copies) AS u(n, copies) WHERE u.n IS NOT NULL
                GROUP BY u.n, u.copies HAVING count(*) = u.copies ORDER BY u.n);
        END;
    END IF;
    PERFORM @schema@._wake(queues, wake);
    RETURN duplicates;
END
$$;

-- Publishes one message and returns its id, or null if dedup_key made it a no-op.
-- The message that waits under that key then starts only after this transaction.
CREATE OR REPLACE FUNCTION @schema@.publish(
    queue text, payload bytea, key text DEFAULT NULL, subject text DEFAULT NULL, headers jsonb DEFAULT NULL,
    id text DEFAULT NULL, delay interval DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    dedup_key text DEFAULT NULL, wake text DEFAULT 'auto'
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    max_payload bigint := coalesce(nullif(current_setting('postern.max_payload_bytes', true), '')::bigint, 16777216);
    due         timestamptz := coalesce(deliver_at, clock_timestamp() + delay);
    problem     text;
BEGIN
    key := nullif(key, '');
    dedup_key := nullif(dedup_key, '');
    id := coalesce(nullif(id, ''), gen_random_uuid()::text);
    headers := nullif(nullif(headers, 'null'), '{}');
    problem := CASE
        WHEN coalesce(queue, '') = '' THEN 'the queue is empty; name one'
        WHEN octet_length(queue) > 255 THEN 'the queue name is over 255 bytes; shorten it'
        WHEN queue ~ E'[\\x01-\\x1f\\x7f]' THEN 'the queue name holds a control character; remove it'
        WHEN octet_length(id) > 255 THEN 'the id is over 255 bytes; shorten it'
        WHEN octet_length(key) > 1024 THEN 'the key is over 1024 bytes; shorten or hash it'
        WHEN octet_length(subject) > 1024 THEN 'the subject is over 1024 bytes; shorten it'
        WHEN octet_length(dedup_key) > 1024 THEN 'dedup_key is over 1024 bytes; shorten or hash it'
        WHEN octet_length(payload) > max_payload THEN
            'the payload is over ' || max_payload || ' bytes; send a reference, or raise postern.max_payload_bytes'
        WHEN jsonb_typeof(headers) <> 'object' OR headers @? 'strict $.* ? (@.type() != "string")' THEN
            'headers must be a JSON object of strings; cast the values to text'
        WHEN jsonb_exists(headers, '') THEN 'a header has an empty name; name it'
        WHEN octet_length(headers::text) > 32768 THEN 'the headers are over 32768 bytes as JSON; move data to the payload'
        WHEN delay IS NOT NULL AND deliver_at IS NOT NULL THEN 'both delay and deliver_at are set; give one'
        WHEN due > '9999-12-31 23:59:59Z' THEN 'the message would be due after the year 9999; give an earlier time'
        WHEN key IS NOT NULL AND due > clock_timestamp() THEN
            'a message with a key cannot be scheduled, as it would hold up its key; drop the key or the delay'
        WHEN coalesce(wake, '') NOT IN ('auto', 'always', 'never') THEN 'wake must be auto, always or never'
    END;
    -- One condition for both, because each costs every transaction its set-up.
    IF problem IS NOT NULL OR current_setting('postern_@hash@.sequence_checked', true) IS DISTINCT FROM 'on' THEN
        IF problem IS NOT NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = 'postern.publish: ' || problem;
        END IF;
        PERFORM @schema@._refuse_taken_seq(queue);
    END IF;
    RETURN CASE WHEN @schema@._publish(
        ARRAY[queue], ARRAY[id], ARRAY[coalesce(payload, '')], ARRAY[key], ARRAY[nullif(subject, '')], ARRAY[headers::text],
        NULL, CASE WHEN due IS NOT NULL THEN ARRAY[due] END, CASE WHEN dedup_key IS NOT NULL THEN ARRAY[dedup_key] END, wake
    ) = '{}' THEN id END;
END
$$;

CREATE OR REPLACE FUNCTION @schema@.publish(
    queue text, payload text, key text DEFAULT NULL, subject text DEFAULT NULL, headers jsonb DEFAULT NULL,
    id text DEFAULT NULL, delay interval DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    dedup_key text DEFAULT NULL, wake text DEFAULT 'auto'
) RETURNS text LANGUAGE sql AS $$
    SELECT @schema@.publish(queue, convert_to(payload, 'UTF8'), key, subject, headers, id, delay, deliver_at, dedup_key, wake)
$$;

CREATE OR REPLACE FUNCTION @schema@.publish(
    queue text, payload jsonb, key text DEFAULT NULL, subject text DEFAULT NULL, headers jsonb DEFAULT NULL,
    id text DEFAULT NULL, delay interval DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    dedup_key text DEFAULT NULL, wake text DEFAULT 'auto'
) RETURNS text LANGUAGE sql AS $$
    SELECT @schema@.publish(queue, convert_to(payload::text, 'UTF8'), key, subject, headers, id, delay, deliver_at, dedup_key, wake)
$$;

CREATE OR REPLACE FUNCTION @schema@.publish(
    queue text, payload json, key text DEFAULT NULL, subject text DEFAULT NULL, headers jsonb DEFAULT NULL,
    id text DEFAULT NULL, delay interval DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    dedup_key text DEFAULT NULL, wake text DEFAULT 'auto'
) RETURNS text LANGUAGE sql AS $$
    SELECT @schema@.publish(queue, convert_to(payload::text, 'UTF8'), key, subject, headers, id, delay, deliver_at, dedup_key, wake)
$$;
