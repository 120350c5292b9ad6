package broker

import (
	"context"
	"errors"
	"time"

	"github.com/postern-outbox/postern/internal/limits"
	"github.com/postern-outbox/postern/internal/store/admin"
)

// The errors of [Broker.AddDead].
var (
	ErrNoMessage = errors.New("no message with this id waits in the queue")
	ErrLeased    = errors.New("the message is in a subscriber's hands, or locked by an open transaction")
)

// leasePatience outlasts the moments for which a failing message is leased.
const leasePatience = 5 * time.Second

// AddDead sets one ready, scheduled, retrying or blocked message aside as a dead
// letter, which [Broker.Redrive] can bring back. The messages that wait behind it
// in its key go on at once: the dead letter never holds the key.
//
// Ids need not be unique. Of several messages it takes the oldest that has failed,
// or else the oldest, and returns how many others have the id. If there is none it
// returns [ErrNoMessage]. It waits 5 s for a leased one to come back, and then returns [ErrLeased].
//
// Ids have no index, so it reads through the whole queue, in short steps that hold no lock.
func (b *Broker) AddDead(ctx context.Context, queue, id string) (others int, err error) {
	if err := checkQueue(queue); err != nil {
		return 0, err
	}
	if id == "" || !limits.IsText(id) {
		return 0, invalidf("the id is empty, or holds NUL or invalid UTF-8; give a message's id")
	}
	result, others, err := b.admin.SetAside(ctx, queue, id, leasePatience)
	switch {
	case err != nil:
	case result == admin.NotFound:
		err = ErrNoMessage
	case result == admin.Leased:
		err = ErrLeased
	}
	return others, b.explain(ctx, "set the message aside", err)
}
