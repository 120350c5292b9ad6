package brokertest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/postern-outbox/postern/broker/brokertest"
	"github.com/postern-outbox/postern/outbox"
)

func ExampleRecorder() {
	// The code under test takes a Sender, and gets a *outbox.Publisher in production.
	welcome := func(ctx context.Context, publisher outbox.Sender, tx outbox.Querier, user string) error {
		_, err := publisher.Publish(ctx, tx, outbox.Message{Queue: "mail", Subject: "mail.welcome", Payload: []byte(user)})
		return err
	}

	var recorder brokertest.Recorder
	if err := welcome(context.Background(), &recorder, nil, "user-7"); err != nil {
		log.Panic(err)
	}
	// In a test: recorder.Messages().Require(t, outbox.Message{Subject: "mail.welcome"})
	for _, m := range recorder.Messages() {
		fmt.Printf("%s: %s\n", m.Subject, m.Payload)
	}
	// Output:
	// mail.welcome: user-7
}
