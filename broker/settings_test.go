package broker_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

func TestDeliveryIsRightWhateverTheSessionsSettings(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]map[string]string{
		"formats": {
			"datestyle": "SQL, DMY", "intervalstyle": "sql_standard", "timezone": "Pacific/Chatham",
			"bytea_output": "escape", "extra_float_digits": "-15", "client_encoding": "LATIN1",
		},
		"parsing":      {"standard_conforming_strings": "off", "search_path": "", "quote_all_identifiers": "on", "transform_null_equals": "on"},
		"transactions": {"default_transaction_isolation": "serializable", "synchronous_commit": "off", "row_security": "off"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := testqueue.On(t, testenv.Connect(t, testenv.URL(t), func(c *pgxpool.Config) {
				for setting, value := range settings {
					c.ConnConfig.RuntimeParams[setting] = value
				}
				c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec // all text, so every setting can bite
			}))
			differences, err := migrations.Check(t.Context(), o.Pool, migrations.CheckConfig{Schema: o.Schema})
			require.NoError(t, err)
			require.Empty(t, differences)

			publisher, err := outbox.New(outbox.Config{Schema: o.Schema})
			require.NoError(t, err)
			const awkward = `\x00 \' é`
			began := time.Now()
			receipts, err := publisher.Publish(t.Context(), o.Pool,
				outbox.Message{Queue: "q", ID: "retried", Key: awkward, DedupKey: "d", Payload: []byte(awkward)},
				outbox.Message{Queue: "q", ID: "duplicate", DedupKey: "d"},
				outbox.Message{Queue: "q", ID: "behind", Key: awkward, Payload: []byte(awkward)},
				outbox.Message{Queue: "q", ID: "later", DeliverAt: began.Add(time.Hour)})
			require.NoError(t, err)
			require.Equal(t, []outbox.Receipt{{ID: "retried"}, {ID: "duplicate", Duplicate: true}, {ID: "behind"}, {ID: "later"}}, receipts)

			var handled []subscriber.Message
			o.Drain(subscriber.Config{Queue: "q", Retry: subscriber.Exponential(time.Millisecond, time.Millisecond),
				Handler: func(_ context.Context, m *subscriber.Message) error {
					if handled = append(handled, *m); len(handled) == 1 {
						return errors.New(awkward)
					}
					return nil
				}})
			require.Len(t, handled, 3)
			for i, id := range []string{"retried", "retried", "behind"} {
				m := handled[i]
				require.Equal(t, []string{id, awkward, awkward, "q"}, []string{m.ID, m.Key, string(m.Payload), m.Subject})
				require.WithinDuration(t, began, m.PublishedAt, testqueue.Patience)
			}
		})
	}
}
