package natssink_test

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
)

// fromStream returns a message with the id "a", which its stream has reused.
func fromStream(position, payload string) relay.Message {
	return relay.Message{ID: "a", Origin: "S", Position: position, Subject: "orders", Key: "k", Payload: []byte(payload)}
}

// storedIDs lists the Nats-Msg-Id and payload of each message in ORDERS.
func storedIDs(t *testing.T, url string) (ids []string) {
	for _, raw := range readAll(t, url, "ORDERS") {
		assert.Equal(t, "a", raw.Header.Get("Postern-Id"))
		ids = append(ids, raw.Header.Get("Nats-Msg-Id")+" "+string(raw.Data))
	}
	return ids
}

func TestAReusedIDIsNoRepeat(t *testing.T) {
	t.Parallel()
	srv := startServer(t, nil)
	createStream(t, srv.URL(), orders)
	for range 2 {
		expect(t, open(t, srv.URL()), "stored stored stored", fromStream("S:1:1", "x"), fromStream("S:2:2", "x"), fromStream("S:3:3", "y"))
	}
	assert.Equal(t, []string{"S:a x", "S@S%3A2%3A2:a x", "S@S%3A3%3A3:a y"}, storedIDs(t, srv.URL()))
}

func TestARepeatOfAMessageStoredWithoutItsPositionIsDropped(t *testing.T) {
	t.Parallel()
	srv := startServer(t, nil)
	createStream(t, srv.URL(), orders)
	_, err := connect(t, srv.URL()).PublishMsg(t.Context(), &nats.Msg{
		Subject: "orders", Data: []byte("x"), Header: nats.Header{"Nats-Msg-Id": {"S:a"}, "Postern-Id": {"a"}, "Postern-Key": {"k"}},
	})
	require.NoError(t, err)
	expect(t, open(t, srv.URL()), "stored stored", fromStream("S:1:1", "x"), fromStream("S:2:2", "y"))
	assert.Equal(t, []string{"S:a x", "S@S%3A2%3A2:a y"}, storedIDs(t, srv.URL()))
}

func TestAReusedIDIsStoredWhenTheFirstCannotBeRead(t *testing.T) {
	t.Parallel()
	srv := startServer(t, func(o *server.Options) {
		o.Users = []*server.User{{Username: "admin", Password: "pw"}, {Username: "app", Password: "pw", Permissions: &server.Permissions{
			Publish: &server.SubjectPermission{Allow: []string{"orders"}},
		}}}
	})
	admin := "nats://admin:pw@" + srv.Addr()
	stream := createStream(t, admin, orders)
	publisher := open(t, "nats://app:pw@"+srv.Addr()+"?timeout=1h")
	expect(t, publisher, "stored stored stored", fromStream("S:1:1", "x"), fromStream("S:2:2", "y"), fromStream("S:2:2", "y"))
	require.NoError(t, stream.DeleteMsg(t.Context(), 1))
	expect(t, open(t, admin), "stored", fromStream("S:3:3", "z"))
	assert.Equal(t, []string{"S@S%3A2%3A2:a y", "S@S%3A3%3A3:a z"}, storedIDs(t, admin))
}
