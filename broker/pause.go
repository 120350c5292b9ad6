package broker

import "context"

// Pause stops every process from leasing the queue's messages until [Broker.Resume].
// Messages that are already leased are still handled, and publishing goes on.
// Pausing a paused queue does nothing.
func (b *Broker) Pause(ctx context.Context, queue string) error {
	if err := checkQueue(queue); err != nil {
		return err
	}
	return b.explain(ctx, "pause the queue", b.admin.Pause(ctx, queue))
}

// Resume undoes [Broker.Pause] and wakes the queue's subscribers. Resuming a
// queue that is not paused does nothing.
func (b *Broker) Resume(ctx context.Context, queue string) error {
	if err := checkQueue(queue); err != nil {
		return err
	}
	return b.explain(ctx, "resume the queue", b.admin.Resume(ctx, queue))
}
