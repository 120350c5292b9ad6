// Package loopback finds ports for the private servers.
package loopback

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

// Host is the only address that a private server listens on.
const Host = "127.0.0.1"

// Addr returns host:port for a port on [Host].
func Addr(port int) string { return net.JoinHostPort(Host, strconv.Itoa(port)) }

// FreePort returns a port that was free a moment ago. It lies below the range
// that systems give to outgoing connections, so none of those can take it
// while its server is down for a restart.
func FreePort() (int, error) {
	const first, count = 20000, 12000
	var err error
	for range 100 {
		port := first + rand.IntN(count)
		var l net.Listener
		if l, err = net.Listen("tcp", Addr(port)); err == nil {
			return port, l.Close()
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}
