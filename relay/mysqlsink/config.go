package mysqlsink

import (
	"crypto/tls"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/sinkurl"
	"github.com/postern-outbox/postern/internal/table"
	"github.com/postern-outbox/postern/relay"
)

// Mode is the way in which a repeated row key is written.
type Mode string

// The modes keep the first row (the default), keep the last, or keep them all.
const (
	InsertIgnore Mode = table.InsertIgnore
	Merge        Mode = table.Merge
	Append       Mode = table.Append
)

// Config describes a MySQL or MariaDB table.
type Config struct {
	// Address is host:port.
	Address  string
	User     string
	Password relay.Secret
	// TLS turns TLS on.
	TLS      *tls.Config
	Database string
	// Table is postern_records by default.
	Table string
	Mode  Mode
	// Key chooses the row key: "id" (the default), "position" or "payload.FIELD".
	Key string
	// Create lets the sink create a missing table.
	Create bool
	// Timeout is how long a batch may take. The default is 30 s.
	Timeout time.Duration
}

// ParseURL reads a URL such as
// mysql://user:password@host/database?table=events&create=true.
func ParseURL(raw string) (Config, error) {
	u, err := sinkurl.Parse(raw, "mysql")
	if err != nil {
		return Config{}, err
	}
	s := table.ReadSettings(u)
	config := Config{
		Address: u.Address(3306), User: u.Login(), Password: relay.NewSecret(u.Password()), TLS: u.TLS(false),
		Database: strings.TrimPrefix(u.Path, "/"),
		Table:    s.Table, Mode: Mode(s.Mode), Key: s.Key, Create: s.Create, Timeout: s.Timeout,
	}
	return config, u.Err()
}
