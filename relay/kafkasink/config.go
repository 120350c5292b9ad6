package kafkasink

import (
	"crypto/tls"
	"time"

	"github.com/postern-outbox/postern/internal/sinkurl"
	"github.com/postern-outbox/postern/relay"
)

// The SASL mechanisms.
const (
	saslPlain    = "plain"
	saslScram256 = "scram-sha-256"
	saslScram512 = "scram-sha-512"
)

// Config describes a Kafka cluster and the topics to write.
type Config struct {
	// Brokers holds the host:port of some of the brokers.
	Brokers []string
	// Topic is a name, or a template with {subject}, {origin}, {key}, {id} or
	// {header.NAME}. The default is "{subject}". Topics are not created.
	Topic string
	// User turns SASL on.
	User     string
	Password relay.Secret
	// SASL is "plain" (the default), "scram-sha-256" or "scram-sha-512".
	SASL string
	// TLS turns TLS on.
	TLS *tls.Config
	// Compression is "snappy" (the default), "gzip", "lz4", "zstd" or "none".
	Compression string
	// MaxMessageBytes is the largest record, with its key and headers. The
	// default, 1,000,000, suits a broker's own default.
	MaxMessageBytes int
	// Timeout bounds the wait for acknowledgements. The default is 30 s.
	Timeout time.Duration
}

// ParseURL reads a URL such as kafka://broker1:9092,broker2:9092?topic=events.
// The topic may also be given as the path.
func ParseURL(raw string) (Config, error) {
	u, err := sinkurl.Parse(raw, "kafka")
	if err != nil {
		return Config{}, err
	}
	config := Config{
		Brokers:         u.Addresses(9092),
		Topic:           u.String("topic"),
		User:            u.Login(),
		Password:        relay.NewSecret(u.Password()),
		SASL:            u.OneOf("sasl", saslPlain, saslScram256, saslScram512),
		TLS:             u.TLS(false),
		Compression:     u.OneOf("compression", "snappy", "gzip", "lz4", "zstd", "none"),
		MaxMessageBytes: int(u.Bytes("max_message_bytes")),
		Timeout:         u.Duration("timeout"),
	}
	if len(u.Path) > 1 {
		if config.Topic != "" {
			u.Fail("topic", "is also given as the path: keep one")
		}
		config.Topic = u.Path[1:]
	}
	return config, u.Err()
}
