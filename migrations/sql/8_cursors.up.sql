-- Cursors are kept in the database, so that a new subscriber starts where the others are.
SET LOCAL lock_timeout = '5s';

-- How far a subscriber has read. Every message behind it is deleted, leased,
-- parked, or due after timer_at, unless its transaction had not ended: such a
-- transaction's rows lie at or after the seq that is noted for it.
CREATE TYPE @schema@._scan_cursor AS (
    seq           bigint,
    open_xids     xid8[],      -- transactions that were running
    open_seqs     bigint[],
    xmax          xid8,        -- transactions from this one on had not ended either
    xmax_seq      bigint,
    next_xid      xid8,        -- transactions from this one on had not begun
    next_seq      bigint,
    timer_at      timestamptz, -- a position in messages_due
    timer_seq     bigint,
    leases_at     timestamptz, -- no lease expires before this
    keys_at       timestamptz, -- no waiting key is due before this
    read_at       timestamptz,
    epoch         integer,     -- see _epoch
    checked_seq   bigint,      -- next_seq when _excuse_bystanders last ran
    unsaved       integer,     -- messages passed since the cursor was stored
    parking       text,        -- how the next claim treats keys in its way: see _plan_parking
    blocked_since timestamptz
);

-- Messages that a claim may lease, as parallel arrays.
CREATE TYPE @schema@._candidates AS (seqs bigint[], keys text[], sizes integer[]);

-- Only a shortcut: without its row, a subscriber reads its queue from the start.
CREATE @unlogged@ TABLE @schema@.cursors (
    queue      text COLLATE "C" NOT NULL,
    look_ahead boolean NOT NULL, -- this one has also passed the messages of waiting keys
    position   @schema@._scan_cursor NOT NULL,
    low_water  bigint NOT NULL,  -- below this seq, the queue has only redriven messages that hold their key
    PRIMARY KEY (queue, look_ahead)
);
ALTER TABLE @schema@.cursors SET (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off
);
