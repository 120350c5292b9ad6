package subscriber_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
)

func TestAFlushThatTimesOutIsRetriedSmaller(t *testing.T) {
	r := newRig(t)
	r.publish("", numbered("m", 400)...)
	// The trigger stands in for a statement_timeout that only large deletes reach, however loaded the server is.
	r.exec(`CREATE FUNCTION @schema@.slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			IF (SELECT count(*) FROM gone) > 30 THEN RAISE query_canceled; END IF;
			RETURN NULL;
		END $$;
		CREATE TRIGGER slow AFTER DELETE ON @schema@.messages REFERENCING OLD TABLE AS gone EXECUTE FUNCTION @schema@.slow()`)
	var seen journal
	r.drain(subscriber.Config{Handler: seen.handle, LeaseSize: 400, FlushWait: never})
	require.ElementsMatch(t, numbered("m", 400), seen.list())
}
