package kafkasink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Check implements [relay.Sink]. The user must be allowed to produce. A topic that
// is not a template must exist, let the user write, and have its leaders and
// enough replicas in sync.
func (s *Sink) Check(ctx context.Context) error {
	var problem error
	err := s.clients.Use(ctx, func(ctx context.Context, c *client) bool {
		problem = s.check(ctx, c)
		return problem == nil
	})
	return cmp.Or(err, problem)
}

func (s *Sink) check(ctx context.Context, c *client) error {
	request := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}, IncludeTopicAuthorizedOperations: true}
	name, fixed := s.topic.Fixed()
	if fixed {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	response, err := request.RequestWith(ctx, c)
	if err != nil {
		return fmt.Errorf("reach Kafka: %w", err)
	}
	if fixed && len(response.Topics) == 1 {
		if err := c.checkTopic(ctx, name, response.Topics[0]); err != nil {
			return fmt.Errorf("topic %s: %w", name, err)
		}
	}
	if _, _, err := c.ProducerID(ctx); err != nil {
		return fmt.Errorf("start an idempotent producer, which needs Write on a topic, or before Kafka 2.8 IdempotentWrite on the cluster: %w", err)
	}
	return nil
}

func (c *client) checkTopic(ctx context.Context, name string, topic kmsg.MetadataResponseTopic) error {
	if err := kerr.ErrorForCode(topic.ErrorCode); err != nil {
		return err
	}
	// A broker that lists the rights lists Describe, without which it would not have answered.
	may := func(operation kmsg.ACLOperation) bool { return topic.AuthorizedOperations&(1<<operation) != 0 }
	if may(kmsg.ACLOperationDescribe) && !may(kmsg.ACLOperationWrite) {
		return errors.New("the user may not write to it: allow the operation Write in its ACL")
	}
	needed := c.minInSync(ctx, name)
	for _, partition := range topic.Partitions {
		if partition.Leader < 0 {
			return fmt.Errorf("partition %d has no leader", partition.Partition)
		}
		// Kafka 4 asks for no more replicas than a partition has.
		if len(partition.ISR) < min(needed, len(partition.Replicas)) {
			return fmt.Errorf("partition %d has %d replicas in sync, and min.insync.replicas is %d", partition.Partition, len(partition.ISR), needed)
		}
	}
	return nil
}

// minInSync returns a topic's min.insync.replicas, or zero if the user may not ask.
func (c *client) minInSync(ctx context.Context, topic string) int {
	const setting = "min.insync.replicas"
	request := &kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{setting}},
	}}
	response, err := request.RequestWith(ctx, c)
	if err != nil || len(response.Resources) != 1 {
		return 0
	}
	for _, config := range response.Resources[0].Configs {
		if config.Name == setting && config.Value != nil {
			n, _ := strconv.Atoi(*config.Value)
			return n
		}
	}
	return 0
}
