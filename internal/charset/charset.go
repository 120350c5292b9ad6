// Package charset makes a connection speak the encoding of Go's strings.
//
// pgx sends and reads strings as they are, and the server takes them to be in the
// session's client_encoding, which a database, a role or a URL can set to anything.
package charset

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"
)

// Set changes the session's encoding for good. It sends nothing if that is right already.
func Set(ctx context.Context, conn *pgconn.PgConn) error { return change(ctx, conn, wanted(conn)) }

// During calls f with the session in the right encoding, and then puts back the one
// that its owner chose. That takes two round trips, and none if it is right already.
// conn must be outside a transaction.
func During(ctx context.Context, conn *pgconn.PgConn, f func() error) error {
	chosen := current(conn)
	if err := Set(ctx, conn); err != nil {
		return err
	}
	err := f()
	if change(ctx, conn, chosen) != nil {
		_ = conn.Close(ctx) // keeps it from going back to its pool
	}
	return err
}

// wanted is UTF8, except in a SQL_ASCII database. That converts nothing, and would
// refuse to send a UTF8 session whatever other bytes it was given.
func wanted(conn *pgconn.PgConn) string {
	if conn.ParameterStatus("server_encoding") == "SQL_ASCII" {
		return "SQL_ASCII"
	}
	return "UTF8"
}

func current(conn *pgconn.PgConn) string { return conn.ParameterStatus("client_encoding") }

func change(ctx context.Context, conn *pgconn.PgConn, encoding string) error {
	if current(conn) == encoding {
		return nil
	}
	const sql = `SELECT pg_catalog.set_config('client_encoding', $1, false)`
	if _, err := conn.ExecParams(ctx, sql, [][]byte{[]byte(encoding)}, nil, nil, nil).Close(); err != nil {
		return fmt.Errorf("set client_encoding to %s: %w", encoding, err)
	}
	return nil
}
