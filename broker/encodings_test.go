package broker_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/dburl"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

// encodedOutbox returns one outbox twice: through UTF8 sessions, and through those that get the database's setting.
func encodedOutbox(t *testing.T, database, session string) (utf8, app *testqueue.Outbox) {
	url := testenv.EncodedDatabase(t, database)
	utf8 = testqueue.On(t, testenv.Connect(t, url, withSetting("client_encoding", "UTF8")))
	utf8.Exec(`ALTER DATABASE ` + utf8.Pool.Config().ConnConfig.Database + ` SET client_encoding = '` + session + `'`)
	return utf8, testqueue.Open(t, testenv.Connect(t, url), utf8.Schema)
}

func TestDeliveredTextIsRightInEveryEncoding(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ database, session, text, storedError string }{
		{"UTF8", "LATIN1", "Zoë東京", "Zoë 東京"},
		{"UTF8", "SJIS", "Zoë東京", "Zoë 東京"},
		{"LATIN1", "LATIN1", "Zoë", `Zo\u00eb \u6771\u4eac`},
		{"SQL_ASCII", "LATIN1", "Zoë東京", "Zoë 東京"},
	} {
		t.Run(c.database+" to "+c.session, func(t *testing.T) {
			t.Parallel()
			utf8, app := encodedOutbox(t, c.database, c.session)
			handled := make(chan subscriber.Message, 2)
			stop := app.Start(subscriber.Config{Queue: c.text, PollInterval: time.Hour, Handler: func(ctx context.Context, m *subscriber.Message) error {
				defer func() { handled <- *m }()
				if m.ID == "bad" {
					return subscriber.Reject(errors.New("Zoë 東京"))
				}
				return pgx.BeginFunc(ctx, app.Pool, func(tx pgx.Tx) error { return m.AckTx(ctx, tx) })
			}})
			// Asleep, the subscriber depends on the queue's name in the notification.
			require.Eventually(t, func() (asleep bool) {
				return utf8.Pool.QueryRow(t.Context(), utf8.SQL(`SELECT NOT pg_try_advisory_xact_lock_shared(@schema@._gate($1))`), c.text).Scan(&asleep) == nil && asleep
			}, testqueue.Patience, 10*time.Millisecond)
			utf8.Exec(`SELECT @schema@.publish($1::text, '', key => $1, subject => $1, headers => jsonb_build_object($1, $1), id => id)
				FROM unnest(ARRAY[$1::text, 'bad']) id`, c.text)
			for _, id := range []string{c.text, "bad"} {
				select {
				case m := <-handled:
					require.Equal(t, []string{id, c.text, c.text, c.text}, []string{m.ID, m.Key, m.Subject, m.Headers[c.text]})
				case <-time.After(testqueue.Patience):
					require.FailNow(t, "nothing arrived")
				}
			}
			stop()

			var stored string
			require.NoError(t, utf8.Pool.QueryRow(t.Context(), utf8.SQL(`SELECT error FROM @schema@.dead_letters`)).Scan(&stored))
			require.Equal(t, c.storedError, stored)
			for _, conn := range app.Pool.AcquireAllIdle(t.Context()) {
				encoding := conn.Conn().PgConn().ParameterStatus("client_encoding")
				conn.Release()
				require.Equal(t, c.session, encoding, "the application's sessions stay as they were")
			}
		})
	}
}

func TestAParsedURLGivesUTF8Sessions(t *testing.T) {
	t.Parallel()
	_, app := encodedOutbox(t, "UTF8", "LATIN1")
	cfg, err := dburl.Parse(app.Pool.Config().ConnString())
	require.NoError(t, err)
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	require.NoError(t, err)
	defer pool.Close()
	var text string
	require.NoError(t, pool.QueryRow(t.Context(), `SELECT U&'Zo\00EB \6771'`).Scan(&text))
	require.Equal(t, "Zoë 東", text)
}

func TestBytesThatAreNoUTF8DoNotStopASQLASCIIDatabase(t *testing.T) {
	t.Parallel()
	utf8, app := encodedOutbox(t, "SQL_ASCII", "SQL_ASCII")
	app.Exec(`SELECT @schema@.publish('q', '', id => $1::text)`, "Zo\xeb")
	require.Equal(t, []string{"Zo\xeb"}, utf8.ReceiveIDs("q"))
}

func TestAQueueNameThatTheDatabaseCannotHoldIsRefused(t *testing.T) {
	t.Parallel()
	_, app := encodedOutbox(t, "LATIN1", "LATIN1")
	err := app.Subscribe(t.Context(), subscriber.Config{Queue: "東京", Drain: true, Handler: func(context.Context, *subscriber.Message) error { return nil }})
	require.ErrorContains(t, err, "use a UTF8 database")
}
