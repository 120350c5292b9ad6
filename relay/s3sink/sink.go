// Package s3sink stores each batch as one JSON Lines object in S3 or a store
// like it:
//
//	PREFIX/date=2026-01-02/20260102T030405.000000000Z-SHA256.jsonl.gz
//
// The time is that of the batch's first message and the hash that of its
// records, so the name depends on the content alone: different batches never
// share one, and a repeated batch is stored once. A message is stored once the
// store has answered that the object exists.
package s3sink

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
	"github.com/postern-outbox/postern/relay/internal/record"
)

// Sink is a [relay.Sink] for one bucket and prefix.
type Sink struct {
	config      Config
	credentials *credentials.Credentials
	transport   *http.Transport
	client      *minio.Client
}

// New checks the configuration. It does not connect.
func New(config Config) (*Sink, error) {
	if err := s3utils.CheckValidBucketName(config.Bucket); err != nil {
		return nil, fmt.Errorf("bucket: %w", err)
	}
	if len(config.Prefix) > 800 || s3utils.CheckValidObjectNamePrefix(config.Prefix) != nil || strings.Contains("/"+config.Prefix+"/", "/../") {
		return nil, errors.New(`the prefix must be UTF-8 of at most 800 bytes, with no ".." folder`)
	}
	if config.Timeout < 0 {
		return nil, errors.New("timeout must not be negative")
	}
	config.Timeout = cmp.Or(config.Timeout, time.Minute)
	endpoint, err := url.Parse(cmp.Or(config.Endpoint, os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), "https://s3.amazonaws.com"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.User != nil || len(endpoint.Path) > 1 {
		return nil, errors.New("endpoint must be http://host:port or https://host:port, with no user or path")
	}
	s, secure := &Sink{config: config}, endpoint.Scheme == "https"
	if s.credentials, err = newCredentials(&s.config); err != nil {
		return nil, err
	}
	if s.transport, err = minio.DefaultTransport(secure); err != nil {
		return nil, err
	}
	if config.TLS != nil {
		if !secure {
			return nil, errors.New("the TLS settings need an https:// endpoint")
		}
		s.transport.TLSClientConfig = config.TLS.Clone()
	}
	s.client, err = minio.New(endpoint.Host, &minio.Options{
		Creds: s.credentials, Secure: secure, Transport: s.transport,
		Region: cmp.Or(config.Region, os.Getenv("AWS_REGION")), MaxRetries: 3,
	})
	if err != nil {
		return nil, fmt.Errorf("endpoint: %w", err)
	}
	return s, nil
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	return ordered.Writer[*relay.Message]{
		Prepare:  record.Prepare,
		Together: ordered.Always[*relay.Message],
		Send: func(ctx context.Context, messages []*relay.Message) []error {
			return ordered.All(len(messages), s.put(ctx, messages))
		},
	}.Write(ctx, batch)
}

func (s *Sink) put(ctx context.Context, messages []*relay.Message) error {
	var body bytes.Buffer
	hash, gzip := sha256.New(), !s.config.NoGzip
	if err := record.WriteLines(&body, hash, messages, gzip); err != nil {
		return err
	}
	stamp := messages[0].Time.UTC().Format("date=2006-01-02/20060102T150405.000000000Z")
	name := path.Join(s.config.Prefix, fmt.Sprintf("%s-%x%s", stamp, hash.Sum(nil), record.Extension(gzip)))

	// A multipart upload would lose the create-only condition.
	options := minio.PutObjectOptions{ContentType: "application/x-ndjson", DisableMultipart: true, SendContentMd5: true}
	if gzip {
		options.ContentType = "application/gzip"
	}
	options.SetMatchETagExcept("*")
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	for try := 1; ; try++ {
		object, err := s.client.PutObject(ctx, s.config.Bucket, name, bytes.NewReader(body.Bytes()), int64(body.Len()), options)
		answer := minio.ToErrorResponse(err)
		switch {
		case err == nil && object.ETag == "":
			return relay.Unavailable(s.explain(errors.New("the answer has no ETag: is the endpoint an S3 store?")))
		case err == nil, answer.StatusCode == http.StatusPreconditionFailed:
			return nil // The same name means the same content.
		case answer.Code == "ConditionalRequestConflict" && try < 3:
			continue // Someone else is writing this very object.
		case answer.Code == "EntityTooLarge", answer.StatusCode == http.StatusRequestEntityTooLarge:
			return ordered.Bisect(relay.Reject(s.explain(err)))
		}
		return relay.Unavailable(s.explain(err))
	}
}

func (s *Sink) explain(err error) error {
	if minio.ToErrorResponse(err).StatusCode == http.StatusForbidden {
		return fmt.Errorf("bucket %s: %w (credentials come from access_key and secret_key, the AWS_ variables, or iam=true)", s.config.Bucket, err)
	}
	return fmt.Errorf("bucket %s: %w", s.config.Bucket, err)
}

// Check implements [relay.Sink]. It lists one object, whose refusal tells bad
// credentials from a role that may only write.
func (s *Sink) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	for object := range s.client.ListObjectsIter(ctx, s.config.Bucket, minio.ListObjectsOptions{Prefix: s.config.Prefix, MaxKeys: 1}) {
		if object.Err == nil || minio.ToErrorResponse(object.Err).Code == "AccessDenied" && s.signs() {
			return nil
		}
		return s.explain(object.Err)
	}
	return ctx.Err()
}

func (s *Sink) signs() bool {
	value, err := s.credentials.GetWithContext(s.client.CredContext())
	return err == nil && value.AccessKeyID != ""
}

// Close implements [relay.Sink].
func (s *Sink) Close() error {
	s.transport.CloseIdleConnections()
	return nil
}
