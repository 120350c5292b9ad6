package filesink

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"time"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/record"
)

// folder returns the partition of a message, in the form that Hive, Spark and
// DuckDB read.
func (s *Sink) folder(m *relay.Message) string {
	var subject, date string
	if !s.config.NoSubjectFolders {
		subject = "subject=" + escape(m.Subject)
	}
	if !s.config.NoDateFolders {
		date = "date=" + m.Time.UTC().Format(time.DateOnly)
	}
	return filepath.Join(s.config.Dir, subject, date)
}

// escape makes any subject part of one short name that every system allows.
func escape(subject string) string {
	const maxLength = 120
	var name []byte
	for i, c := range []byte(subject) {
		if len(name) > maxLength {
			sum := sha256.Sum256([]byte(subject))
			return fmt.Sprintf("%s~%x", name, sum[:8])
		}
		// Windows drops a final dot.
		if c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || c == '-' || c == '_' || c == '.' && i < len(subject)-1 {
			name = append(name, c)
		} else {
			name = fmt.Appendf(name, "%%%02X", c)
		}
	}
	return string(name)
}

// nextName returns a name that no other writer will use, and that sorts after
// this sink's earlier ones even if the clock steps back.
func (s *Sink) nextName() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastStamp = max(s.lastStamp+1, time.Now().UnixNano())
	stamp := time.Unix(0, s.lastStamp).UTC().Format("20060102T150405.000000000Z")
	return stamp + "-" + rand.Text()[:16] + record.Extension(s.config.Gzip)
}
