package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheManifestsProbesPassWhileADestinationIsDown(t *testing.T) {
	t.Parallel()
	c, address := newConsole(t), freeAddress(t)
	sink := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }))
	t.Cleanup(sink.Close)
	c.Publish("orders", "", "a", "b", "c", "d", "e")
	runDaemon(t, c.args("relay", "--from", "orders", "--to", sink.URL, "--http", address)...)
	awaitPage(t, "http://"+address+"/readyz", http.StatusServiceUnavailable, "orders: waiting")

	manifest, err := os.ReadFile("../../deploy/kubernetes/relay.yaml")
	require.NoError(t, err)
	probes := regexp.MustCompile(`httpGet:\s+path: (\S+)`).FindAllStringSubmatch(string(manifest), -1)
	require.Len(t, probes, 2)
	for _, probe := range probes {
		response, err := sink.Client().Get("http://" + address + probe[1])
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, http.StatusOK, response.StatusCode, probe[1])
	}
}
