package backoff_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"

	"github.com/postern-outbox/postern/internal/backoff"
)

func TestIsTimeout(t *testing.T) {
	for _, err := range []error{context.DeadlineExceeded, os.ErrDeadlineExceeded, &pgconn.PgError{Code: pgerrcode.QueryCanceled}} {
		assert.True(t, backoff.IsTimeout(fmt.Errorf("write: %w", err)), err)
	}
	for _, err := range []error{nil, io.EOF, context.Canceled, &pgconn.PgError{Code: pgerrcode.UniqueViolation}} {
		assert.False(t, backoff.IsTimeout(err), err)
	}
}
