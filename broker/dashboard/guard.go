package dashboard

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

const minTokenLength = 16

// guard decides who is answered. The page itself holds no data, so the token is
// asked only by the API. It travels in a header, never in a cookie, so no other
// site can make a browser send it.
type guard struct {
	token    string
	hosts    []string
	readOnly bool
	origins  *http.CrossOriginProtection
}

func newGuard(cfg Config) (guard, error) {
	g := guard{token: cfg.Token, readOnly: cfg.ReadOnly, origins: http.NewCrossOriginProtection()}
	if g.token != "" && (len(g.token) < minTokenLength || strings.ContainsFunc(g.token, func(r rune) bool { return r <= ' ' || r > '~' })) {
		return g, fmt.Errorf("the token needs at least %d characters, all printable ASCII and none a space; 'openssl rand -hex 16' makes one", minTokenLength)
	}
	for _, host := range cfg.Hosts {
		if hostname(host) == "" || strings.ContainsAny(host, "/*@ ") {
			return g, errors.New("a host is not a plain name; write it as in ops.example.com")
		}
		g.hosts = append(g.hosts, hostname(host))
	}
	return g, nil
}

func hostname(hostPort string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: hostPort}).Hostname()), ".")
}

// admits refuses a foreign name, which a hostile site can point at this address.
// Any other client can forge the name, so without a token its address counts too.
func (g guard) admits(r *http.Request) bool {
	host := hostname(r.Host)
	if slices.Contains(g.hosts, host) {
		return true
	}
	address, err := netip.ParseAddr(host)
	if g.token != "" {
		return host == "localhost" || err == nil
	}
	peer, _, _ := net.SplitHostPort(r.RemoteAddr)
	return (host == "localhost" || address.IsLoopback()) && net.ParseIP(peer).IsLoopback() && !forwarded(r)
}

// forwarded spots a proxy on this machine, which makes every client look local.
func forwarded(r *http.Request) bool {
	return slices.ContainsFunc([]string{"Forwarded", "X-Forwarded-For", "X-Real-Ip"}, func(name string) bool { return r.Header.Get(name) != "" })
}

func (g guard) page(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "+
			"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'")
		h.Set("Cross-Origin-Resource-Policy", "same-origin")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Referrer-Policy", "same-origin")
		h.Set("Cache-Control", "no-store")
		if !g.admits(r) {
			fail(w, http.StatusForbidden, "the dashboard is not served under this host name, or to this client without a token; add the name to its hosts")
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (g guard) api(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		site := r.Header.Get("Sec-Fetch-Site")
		switch {
		case site == "cross-site" || site == "same-site" || g.origins.Check(r) != nil:
			fail(w, http.StatusForbidden, "the request comes from another site")
		case !g.hasToken(r):
			w.Header().Set("WWW-Authenticate", "Bearer")
			fail(w, http.StatusUnauthorized, "the token is missing or wrong")
		case g.readOnly && r.Method != http.MethodGet:
			fail(w, http.StatusForbidden, "the dashboard is read-only")
		default:
			next.ServeHTTP(w, r)
		}
	})
}

func (g guard) hasToken(r *http.Request) bool {
	want, got := sha256.Sum256([]byte("Bearer "+g.token)), sha256.Sum256([]byte(r.Header.Get("Authorization")))
	return g.token == "" || subtle.ConstantTimeCompare(want[:], got[:]) == 1
}
