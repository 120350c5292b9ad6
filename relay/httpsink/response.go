package httpsink

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/postern-outbox/postern/relay"
)

const (
	maxRetryAfter = time.Hour
	// maxAnswer is how much of a body is read so that the connection can be reused.
	maxAnswer = 64 << 10
)

// judge turns a response into an outcome.
func (t *target) judge(response *http.Response) error {
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	status := response.StatusCode
	if status >= 200 && status <= 299 {
		return nil
	}
	err := errors.New(strings.TrimSpace(fmt.Sprintf("the webhook answered %d %s", status, http.StatusText(status))))
	wait := retryAfter(response.Header.Get("Retry-After"), time.Now())
	switch status {
	case http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity, http.StatusRequestHeaderFieldsTooLarge:
		// Here the body says what is wrong with the message.
		if reason := t.excerpt(body); reason != "" {
			err = fmt.Errorf("%w: %q", err, reason)
		}
		return relay.Reject(err)
	}
	if status >= 300 && status <= 399 {
		err = fmt.Errorf("%w: redirects are not followed, so give the final URL", err)
	}
	if wait > 0 || status == http.StatusTooManyRequests {
		return &relay.UnavailableError{Err: err, RetryAfter: wait}
	}
	// Even 401 or 404 may be a firewall's answer to one body. The route can tell
	// that from an outage by what becomes of the other messages.
	return err
}

// excerpt returns the start of a body, less the secrets that it may echo.
func (t *target) excerpt(body []byte) string {
	secrets := []string{t.url.RawQuery}
	for _, values := range t.url.Query() {
		secrets = append(secrets, values...)
	}
	secrets = append(secrets, strings.Split(t.url.Path+"/"+t.url.EscapedPath(), "/")...)
	for _, values := range t.headers {
		secrets = append(secrets, strings.Fields(values[0])...)
	}
	text := string(body)
	for _, secret := range secrets {
		// Hiding every "v1" or "1" would leave nothing to read.
		if len(secret) >= 6 {
			text = strings.ReplaceAll(text, secret, "xxxxx")
		}
	}
	return fmt.Sprintf("%.300s", strings.TrimSpace(text))
}

// retryAfter reads seconds or a date, and returns zero for anything else.
func retryAfter(value string, now time.Time) time.Duration {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return min(time.Duration(seconds)*time.Second, maxRetryAfter)
	}
	if date, err := http.ParseTime(value); err == nil {
		return min(max(date.Sub(now), 0), maxRetryAfter)
	}
	return 0
}
