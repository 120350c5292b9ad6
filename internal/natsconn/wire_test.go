package natsconn_test

import (
	"net/textproto"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/natsconn"
)

func FuzzHeaderValue(f *testing.F) {
	for _, seed := range []string{"", "plain", " a", "a\t", "a\r\nb", "é", "=?utf-8?b?", "=?utf-8?b?YSA=?=", "=?utf-8?b?YQ==?="} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		encoded := natsconn.EncodeValue(value)
		require.Equal(t, encoded, textproto.TrimString(encoded))
		require.False(t, strings.ContainsAny(encoded, "\r\n"))
		require.Equal(t, value, natsconn.DecodeValue(encoded))
		if decoded := natsconn.DecodeValue(value); decoded != value {
			require.Equal(t, value, natsconn.EncodeValue(decoded), "two headers must not decode to one value")
		}
	})
}

func FuzzSubject(f *testing.F) {
	for _, seed := range []string{"", "a", "a.b", "a..b", ".", "a.*", ">", "a>", "a b", "a\r\nPUB x 0", "é"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, subject string) {
		if natsconn.CheckSubject(subject) == nil {
			require.True(t, server.IsValidLiteralSubject(subject))
			require.False(t, strings.ContainsAny(subject, " \t\r\n"))
		}
	})
}
