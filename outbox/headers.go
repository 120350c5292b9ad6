package outbox

import "strings"

// jsonEscapes holds the escapes with which PostgreSQL prints jsonb. encoding/json
// has more, and would measure headers differently from the SQL function publish.
// One of them, \u2028, is also refused by a SQL_ASCII database.
var jsonEscapes = func() (escapes [256]string) {
	const hex = "0123456789abcdef"
	for c := range byte(' ') {
		escapes[c] = `\u00` + string([]byte{hex[c>>4], hex[c&15]})
	}
	escapes['\b'], escapes['\f'], escapes['\n'], escapes['\r'], escapes['\t'] = `\b`, `\f`, `\n`, `\r`, `\t`
	escapes['"'], escapes['\\'] = `\"`, `\\`
	return escapes
}()

// jsonLen is the length of s as a JSON string.
func jsonLen(s string) int {
	n := len(`""`)
	for i := range len(s) {
		n += max(1, len(jsonEscapes[s[i]]))
	}
	return n
}

// headersJSON returns a JSON object, or nothing if there are no headers.
func headersJSON(headers map[string]string) string {
	if len(headers) == 0 {
		return ""
	}
	var b strings.Builder
	b.Grow(64 * len(headers))
	separator := byte('{')
	for name, value := range headers {
		b.WriteByte(separator)
		writeJSON(&b, name)
		b.WriteByte(':')
		writeJSON(&b, value)
		separator = ','
	}
	b.WriteByte('}')
	return b.String()
}

func writeJSON(b *strings.Builder, s string) {
	b.WriteByte('"')
	for i := range len(s) {
		if escape := jsonEscapes[s[i]]; escape != "" {
			b.WriteString(escape)
		} else {
			b.WriteByte(s[i])
		}
	}
	b.WriteByte('"')
}
