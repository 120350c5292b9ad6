package tabletest

import (
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

// ambiguousKey writes payloads whose keys differ, and would be read as the same.
func ambiguousKey(t trial) {
	good := []string{`{"name":"tag\ufffd"}`, `{"name":"tag\ud83d\ude00","other":"\ud83d"}`, `{"name":"a"}`, `{"name":"A"}`, `{"name":"a "}`, `{"name":1}`, `{"name":1.0}`}
	sink := t.open("create=true&key=payload.name")
	for _, payload := range good {
		sinkenv.Write(t.T, sink, "stored", message("", payload))
	}
	for payload, why := range map[string]string{
		`{"name":"tag\ud83d"}`:    "surrogate",
		`{"name":"tag\ud83e"}`:    "surrogate",
		"{\"name\":\"tag\xe9\"}":  "UTF-8",
		`{"name":"b","name":"a"}`: "twice",
		`{"Name":"b"}`:            "missing",
	} {
		assert.Contains(t, sinkenv.Write(t.T, sink, "rejected", message("", payload)), why)
	}
	t.holds(good...)
}

// reusedID has a stream give one id to several messages.
func reusedID(t trial) {
	at := func(position, payload string, headers map[string]string) relay.Message {
		return relay.Message{ID: "id", Origin: "S", Position: position, Subject: "s", Key: "k", Headers: headers, Payload: []byte(payload), Time: time.Now()}
	}
	follower := at("S:4", "4", nil)
	follower.ID = "other"
	sink := t.open("create=true")
	for range 2 {
		sinkenv.Write(t.T, sink, "stored stored", at("S:1", "1", nil), at("S:2", "2", nil))
		sinkenv.Write(t.T, sink, "stored stored", at("S:3", "1", map[string]string{"Tenant": "b"}), follower)
	}
	// An encrypting route gives each redelivery another payload.
	sinkenv.Write(t.T, sink, "stored stored", at("S:1", "sealed anew", nil), at("S:2", "sealed anew", nil))
	// A publisher's retry has put the first message into the stream again.
	sinkenv.Write(t.T, sink, "stored", at("S:5", "1", map[string]string{"traceparent": "new"}))

	var positions []string
	for _, m := range t.db.Read(t.T, t.table) {
		assert.Contains(t, []string{"id", "other"}, m.ID)
		positions = append(positions, m.Position)
	}
	assert.Equal(t, []string{"S:1", "S:2", "S:3", "S:4"}, positions)
	t.exec(`DELETE FROM $table WHERE row_key IN ('S/id', 'S/S:2', 'S/S:3', 'S/other')`)
	t.holds()
}

// trimmedKey uses a column that drops trailing spaces without an error.
func trimmedKey(t trial) {
	t.exec(`CREATE TABLE $table (seq serial, row_key varchar(2) UNIQUE, id text, origin text, "position" text, subject text,
		"key" text, headers text, "time" timestamp, encoding text, payload text)`)
	const exact = `{"k":"ab"}`
	for _, mode := range []string{"insert_ignore", "merge"} {
		sink := t.open("key=payload.k&mode=" + mode)
		sinkenv.Write(t.T, sink, "failed stored failed rejected",
			message("", `{"k":"ab "}`), message("", exact), message("", `{"k":"ab  "}`), message("", `{"k":"abc"}`))
		t.holds(exact)
	}
}
