package s3sink

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/minio/minio-go/v7"
)

// Check implements [relay.Sink]. It lists one object, which finds a missing
// bucket or bad credentials, and then asks for leave to upload one.
func (s *Sink) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	for object := range s.client.ListObjectsIter(ctx, s.config.Bucket, minio.ListObjectsOptions{Prefix: s.config.Prefix, MaxKeys: 1}) {
		// A role may be allowed to write and not to list.
		if object.Err != nil && minio.ToErrorResponse(object.Err).Code != "AccessDenied" {
			return s.explain(object.Err)
		}
		break
	}
	if err := s.rehearseUpload(ctx); err != nil {
		return s.explain(err)
	}
	return nil
}

var errGoAhead = errors.New("the store asked for the body")

// rehearseUpload sends an upload's head with "Expect: 100-continue". A store
// either refuses or asks for the body, and gets none, so no object can result.
func (s *Sink) rehearseUpload(ctx context.Context) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	ctx = context.WithValue(ctx, rehearsalKey{}, withheldBody(stop))
	err := s.upload(ctx, s.name(time.Now(), make([]byte, sha256.Size)), []byte("\n"), createOnly)
	if errors.Is(context.Cause(ctx), errGoAhead) || saysItExists(err) {
		return nil
	}
	return err
}

type rehearsalKey struct{}

// withheldBody ends its request when it is read.
type withheldBody context.CancelCauseFunc

func (stop withheldBody) Read([]byte) (int, error) {
	stop(errGoAhead)
	return 0, errGoAhead
}

// rehearsing is a transport that withholds the body of a rehearsed upload.
type rehearsing struct{ http.RoundTripper }

func (t rehearsing) RoundTrip(request *http.Request) (*http.Response, error) {
	if body, ok := request.Context().Value(rehearsalKey{}).(withheldBody); ok && request.Method == http.MethodPut {
		_ = request.Body.Close()
		request = request.Clone(request.Context())
		request.Header.Set("Expect", "100-continue")
		// To keep the connection, net/http would send the body even after a refusal.
		request.Body, request.GetBody, request.Close = io.NopCloser(body), nil, true
	}
	return t.RoundTripper.RoundTrip(request)
}
