package broker

import "context"

// Purge deletes the queue's waiting messages for good, scheduled and retrying
// ones included, and returns how many. Leased messages, dead letters and what is
// published after the call began stay.
//
// It commits in batches, so after an error the count says how far it got.
func (b *Broker) Purge(ctx context.Context, queue string) (int64, error) {
	if err := checkQueue(queue); err != nil {
		return 0, err
	}
	purged, err := b.admin.Purge(ctx, queue)
	return purged, b.explain(ctx, "purge the queue", err)
}
