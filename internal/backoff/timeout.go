package backoff

import (
	"context"
	"errors"

	"github.com/jackc/pgerrcode"
)

// IsTimeout reports whether work ran out of time, by a deadline of ours, of a
// connection or of PostgreSQL.
func IsTimeout(err error) bool {
	var timed interface{ Timeout() bool }
	var coded interface{ SQLState() string }
	return errors.Is(err, context.DeadlineExceeded) || errors.As(err, &timed) && timed.Timeout() ||
		errors.As(err, &coded) && coded.SQLState() == pgerrcode.QueryCanceled
}
