package table

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/jsonfield"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/record"
)

// Row is a message's record, with the key that makes it unique in the table.
// An empty Position or Key is stored as NULL.
type Row struct {
	RowKey, ID, Origin, Position, Subject, Key string
	Headers                                    string
	Time                                       time.Time
	Encoding, Payload                          string
}

func (t *Table) row(m *relay.Message) (*Row, error) {
	if err := record.Validate(m); err != nil {
		return nil, err
	}
	rowKey, err := t.rowKey(m)
	if err != nil {
		return nil, err
	}
	encoding, payload := record.Payload(m.Payload)
	return &Row{
		RowKey: rowKey, ID: m.ID, Origin: m.Origin, Position: m.Position, Subject: m.Subject, Key: m.Key,
		Headers: string(record.AppendHeaders(nil, m.Headers)), Time: m.Time.Truncate(time.Microsecond),
		Encoding: encoding, Payload: string(payload),
	}, nil
}

// latest keeps the last row of each row key, since one statement may not
// update a row twice. As in the sinks' SQL, a stream's redelivery of an older
// message does not replace a newer one.
func latest(rows []*Row) []*Row {
	winners := make(map[string]*Row, len(rows))
	for _, r := range rows {
		if w := winners[r.RowKey]; w == nil || r.Position == "" || r.Origin != w.Origin || !r.Time.Before(w.Time) {
			winners[r.RowKey] = r
		}
	}
	return slices.DeleteFunc(slices.Clone(rows), func(r *Row) bool { return winners[r.RowKey] != r })
}

type keyFunc func(*relay.Message) (string, error)

const keyForms = "must be id, position or payload.FIELD, such as payload.order.id"

// originEscaper keeps the first "/" of a row key unambiguous.
var originEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

func parseKey(key string) (keyFunc, error) {
	switch key {
	case "", "id":
		return func(m *relay.Message) (string, error) {
			return originEscaper.Replace(m.Origin) + "/" + m.ID, nil
		}, nil
	case "position":
		return func(m *relay.Message) (string, error) {
			if m.Position == "" {
				return "", relay.Unavailable(errors.New("key=position needs a JetStream source: use key=id for a queue"))
			}
			return originEscaper.Replace(m.Origin) + "/" + m.Position, nil
		}, nil
	}
	name, inPayload := strings.CutPrefix(key, "payload.")
	if !inPayload || slices.Contains(strings.Split(name, "."), "") {
		return nil, errors.New("key " + keyForms)
	}
	return func(m *relay.Message) (string, error) {
		value, _ := jsonfield.Path{Name: name}.Find(m.Payload)
		if text := value.Text(); text != "" {
			return text, nil
		}
		return "", relay.Reject(fmt.Errorf("the row key %s is missing, empty, or neither a string nor a number", key))
	}, nil
}
