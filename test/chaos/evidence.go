//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/test/chaos/check"
)

// Rows go out whole, as JSON, so that a column that the schema gains is there too.
const (
	backlogSQL = `SELECT jsonb_build_object('queue', queue, 'messages', count(*), 'keys', count(DISTINCT key), 'oldest', min(created_at))
		FROM postern.messages WHERE %s GROUP BY queue`
	oldestSQL = `SELECT to_jsonb(m) - 'payload' || jsonb_build_object(
			'bytes', octet_length(m.payload),
			'leases', (SELECT jsonb_agg(l.token) FROM postern.leases l WHERE l.queue = m.queue AND m.seq = ANY (l.seqs)),
			'waiting_key', (SELECT to_jsonb(w) FROM postern.waiting_keys w WHERE w.queue = m.queue AND w.key = m.key))
		FROM (SELECT *, row_number() OVER (PARTITION BY queue ORDER BY seq) AS place FROM postern.messages WHERE %s) m
		WHERE place <= 50 ORDER BY queue, seq`
)

var serverEvidence = []struct{ title, sql string }{
	{"leases", `SELECT to_jsonb(l) - 'seqs' - 'key_hashes' || jsonb_build_object('messages', cardinality(seqs), 'first_seq', seqs[1], 'expired', expires_at < now())
		FROM postern.leases l ORDER BY queue, expires_at`},
	{"waiting_keys, the 200 longest due", `SELECT to_jsonb(w) FROM postern.waiting_keys w ORDER BY due_at LIMIT 200`},
	{"pg_stat_activity", `SELECT jsonb_strip_nulls(to_jsonb(a)) || jsonb_build_object('blocked_by', pg_blocking_pids(pid))
		FROM pg_stat_activity a ORDER BY xact_start, pid`},
	{"pg_locks", `SELECT jsonb_strip_nulls(to_jsonb(l) || jsonb_build_object('relation', relation::regclass))
		FROM pg_locks l WHERE pid IS DISTINCT FROM pg_backend_pid() ORDER BY granted, pid`},
	{"pg_stat_replication", `SELECT to_jsonb(r) FROM pg_stat_replication r`},
}

// recordEvidence writes down what the servers are doing with a backlog. What it cannot
// learn is evidence too, so it writes errors in the place of answers.
func (r *rig) recordEvidence(ctx context.Context, occasion string, b backlog) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 20*time.Second)
	defer cancel()
	now := check.Now()
	var text bytes.Buffer
	fmt.Fprintf(&text, "%s: %s at %s\n", occasion, b.name, now)
	err := r.db.admin(ctx, func(conn *pgx.Conn) error {
		section := func(title, sql string, args ...any) {
			fmt.Fprintf(&text, "\n== %s\n", title)
			var row string
			rows, _ := conn.Query(ctx, sql, args...)
			if _, err := pgx.ForEachRow(rows, []any{&row}, func() error { _, err := fmt.Fprintln(&text, row); return err }); err != nil {
				fmt.Fprintln(&text, "error:", err)
			}
		}
		// A lock that holds up delivery must not hold up its own record.
		if _, err := conn.Exec(ctx, `SET statement_timeout = '3s'`); err != nil {
			return err
		}
		section("messages by queue", fmt.Sprintf(backlogSQL, b.where), b.args...)
		section("each queue's 50 oldest messages", fmt.Sprintf(oldestSQL, b.where), b.args...)
		for _, e := range serverEvidence {
			section(e.title, e.sql)
		}
		return nil
	})
	if err != nil {
		fmt.Fprintln(&text, "PostgreSQL:", err)
	}
	fmt.Fprint(&text, "\n== the stream\n")
	if info, err := r.nats.info(ctx); err != nil {
		fmt.Fprintln(&text, "error:", err)
	} else {
		_ = json.NewEncoder(&text).Encode(info)
	}

	name := fmt.Sprintf("%s-%s.txt", occasion, time.Unix(0, int64(now)).Format("150405.000"))
	if err := os.WriteFile(filepath.Join(r.dir, name), text.Bytes(), 0o600); err != nil {
		log.Print("could not keep the evidence: ", err)
		return
	}
	log.Printf("%s: %s; the servers' state is in %s", occasion, b.name, name)
}

// keepLog appends a server's log, which ends with the server, to one in the run's folder.
func keepLog(from, dir, name string) {
	text, err := os.ReadFile(from)
	if err == nil {
		var file *os.File
		if file, err = openLog(dir, name); err == nil {
			defer file.Close()
			_, err = file.Write(text)
		}
	}
	if err != nil {
		log.Printf("could not keep the log of %s: %v", name, err)
	}
}

func openLog(dir, name string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}
