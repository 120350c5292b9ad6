package httpsink

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
)

var (
	// setting matches the names of the sink's settings, but for those that a
	// webhook's own query often has: token, user, password, timeout and tls.
	setting = regexp.MustCompile(`^(signing_secret(_file)?|(token|password)_file|header\.[\w-]{1,64}|cloudevents|delivery_ids|concurrency` +
		`|tls_(ca_file|cert_file|key_file|server_name))$`)
	// ambiguousSetting matches those.
	ambiguousSetting = regexp.MustCompile(`^(token|user|password|timeout|tls)$`)
	placeholder      = regexp.MustCompile(`(?i)(?:\{|%7B)(subject|origin|key|id|header\.[\w.-]{1,64})(?:\}|%7D)`)
)

// Warnings describes what is allowed in the URL but probably not meant. A
// warning names the fix, and never a value.
func (s *Sink) Warnings() (warnings []string) {
	address, err := s.config.URL.Reveal()
	if err != nil {
		return nil // Check and Write report it.
	}
	_, query, _ := strings.Cut(address, "?")
	var names []string
	certain := false
	for pair := range strings.SplitSeq(query, "&") {
		name, value, _ := strings.Cut(pair, "=")
		name, _ = url.QueryUnescape(name)
		if own := setting.MatchString(name) || name == "timeout" && hasUnit(value); own || ambiguousSetting.MatchString(name) {
			names, certain = append(names, name), certain || own
		}
	}
	if certain {
		slices.Sort(names)
		warnings = append(warnings, fmt.Sprintf(`the URL's query has %s, which the sink sends to the webhook and does not apply: `+
			`put the sink's settings after "#", as in https://host/path#%s=..., and replace any secret that was sent`, strings.Join(slices.Compact(names), ", "), names[0]))
	}
	if found := placeholder.FindStringSubmatch(address); found != nil {
		warnings = append(warnings, fmt.Sprintf("the URL has {%s}, which is posted as it stands, since a webhook's URL is not a template: "+
			"give each URL a route of its own, or have the webhook read the value from the request's headers", found[1]))
	}
	return warnings
}

// hasUnit reports whether a value is a duration as the sink's settings write it.
func hasUnit(value string) bool {
	d, err := time.ParseDuration(value)
	return err == nil && d > 0
}
