package httpsink

import (
	"crypto/tls"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/sinkurl"
	"github.com/postern-outbox/postern/relay"
)

// Config describes a webhook. Secret files are read again for each batch.
type Config struct {
	// URL is where messages are posted. It is a secret because many webhooks have
	// no other.
	URL relay.Secret
	// User and Password are for basic authentication.
	User     string
	Password relay.Secret
	// Token is sent as a bearer token.
	Token relay.Secret
	// SigningSecret turns Standard Webhooks signatures on. It is "whsec_" and a
	// key in base64; several, separated by spaces, each sign during a rotation.
	SigningSecret relay.Secret
	// Headers are added to every request, and replace a message's own.
	Headers map[string]relay.Secret
	// CloudEvents adds the ce- headers of CloudEvents' binary mode.
	CloudEvents bool
	// DeliveryIDs puts the Postern-Delivery-Id in place of the message's id in
	// Idempotency-Key, webhook-id and ce-id, for a receiver that drops repeats by
	// those and gets one id from several queues, or twice from a stream.
	DeliveryIDs bool
	// Concurrency bounds the requests in flight. The default is 16.
	Concurrency int
	// Timeout bounds a request. The default is 30 s.
	Timeout time.Duration
	// TLS replaces the default settings for https.
	TLS *tls.Config
}

// ParseURL reads a URL such as https://example.com/hook?team=a#concurrency=4.
// The query belongs to the webhook, so the sink's settings follow the "#".
func ParseURL(raw string) (Config, error) {
	u, err := sinkurl.Parse(raw, "http", "https")
	if err != nil {
		return Config{}, err
	}
	u.Address(0)
	config := Config{
		URL:           relay.NewSecret(u.Bare(), ""),
		User:          u.Login(),
		Password:      relay.NewSecret(u.Password()),
		Token:         relay.NewSecret(u.Secret("token")),
		SigningSecret: relay.NewSecret(u.Secret("signing_secret")),
		Headers:       map[string]relay.Secret{},
		CloudEvents:   u.Bool("cloudevents", false),
		DeliveryIDs:   u.Bool("delivery_ids", false),
		Concurrency:   u.Int("concurrency"),
		Timeout:       u.Duration("timeout"),
		TLS:           u.TLS(u.Scheme == "https"),
	}
	for name := range u.Prefixed("header.") {
		name = strings.TrimSuffix(name, "_file")
		config.Headers[name] = relay.NewSecret(u.Secret("header." + name))
	}
	if config.TLS != nil && u.Scheme == "http" {
		u.Fail("tls", "and the tls_ parameters need an https:// URL")
	}
	return config, u.Err()
}
