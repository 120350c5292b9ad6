-- What a subscriber needs beyond its grants, which name neither the sequence nor
-- the table cursors. These run as the schema's owner, and check their caller.

-- Inside a SECURITY DEFINER function current_user is the owner, so this asks about the session's role.
CREATE OR REPLACE FUNCTION @schema@._has_table_right(table_name text, privilege text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), quote_ident(@name@) || '.' || table_name, privilege)
$$;

CREATE OR REPLACE FUNCTION @schema@._require_table_right(table_name text, privilege text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT @schema@._has_table_right(table_name, privilege) THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for table %s', table_name);
    END IF;
    RETURN true;
END
$$;

-- The highest seq that any transaction has drawn, for any queue.
CREATE OR REPLACE FUNCTION @schema@._last_seq() RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN (SELECT s.last_value - (NOT s.is_called)::integer FROM @schema@.message_order s
            WHERE @schema@._require_table_right('leases', 'SELECT'));
END
$$;

-- A queue's stored cursor, or nulls if it has none that is current.
CREATE OR REPLACE FUNCTION @schema@._stored_cursor(q text, ahead boolean, OUT c @schema@._scan_cursor, OUT low_water bigint)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    allowed boolean := @schema@._require_table_right('leases', 'SELECT');
    stored  record;
BEGIN
    SELECT s.position, s.low_water INTO stored FROM @schema@.cursors s WHERE s.queue = q AND s.look_ahead = ahead;
    IF FOUND AND @schema@._is_valid(stored.position) THEN
        c := stored.position;
        low_water := stored.low_water;
    END IF;
END
$$;

-- Stores a cursor, or with a null one removes it. The caller holds the queue lock.
CREATE OR REPLACE FUNCTION @schema@._store_cursor(q text, ahead boolean, c @schema@._scan_cursor, mark bigint)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    allowed boolean := @schema@._require_table_right('leases', 'INSERT');
BEGIN
    IF c.seq IS NULL THEN
        DELETE FROM @schema@.cursors s WHERE s.queue = q AND s.look_ahead = ahead;
    ELSE
        INSERT INTO @schema@.cursors (queue, look_ahead, position, low_water) VALUES (q, ahead, c, mark)
        ON CONFLICT (queue, look_ahead) DO UPDATE SET position = excluded.position, low_water = excluded.low_water;
    END IF;
END
$$;
