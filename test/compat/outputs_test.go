//go:build compat

package compat

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/require"
)

// addJSON notes the path and type of every value in a stream of JSON.
func (f facts) addJSON(t *testing.T, source, text string) {
	t.Helper()
	var visit func(path string, value any)
	visit = func(path string, value any) {
		switch value := value.(type) {
		case nil:
			f.add(fmt.Sprintf("%s has %s", source, path))
			return
		case map[string]any:
			for name, field := range value {
				visit(path+"."+name, field)
			}
		case []any:
			for _, item := range value {
				visit(path+"[]", item)
			}
		}
		f.add(fmt.Sprintf("%s has %s", source, path), fmt.Sprintf("%s has %s as %T", source, path, value))
	}
	for decoder := json.NewDecoder(strings.NewReader(text)); ; {
		var value any
		err := decoder.Decode(&value)
		if errors.Is(err, io.EOF) {
			return
		}
		require.NoError(t, err, "%s: %s", source, text)
		visit("$", value)
	}
}

func TestJSONOutput(t *testing.T) {
	withJSON := regexp.MustCompile(`^postern (.*) --json has the type bool$`)
	arguments := map[string][]string{"dead show": {"dead", "a/1"}}
	eachRelease(t, func(t *testing.T, release *build) {
		commands := [][]string{{"bench", "--format", "json", "--sink", "file", "--messages", "200"}}
		for fact := range commandLine(t, release) {
			if match := withJSON.FindStringSubmatch(fact); match != nil {
				commands = append(commands, slices.Concat(strings.Fields(match[1]), arguments[match[1]], []string{"--json"}))
			}
		}
		ask := func(b *build) facts {
			db, found := b.install(t), facts{}
			b.fill(t, db.asOwner())
			for _, args := range commands {
				// The doctor exits 1 for what it finds here.
				p := b.start(t, db.owner, append(slices.Clone(args), "--database-url", db.owner)...).wait()
				require.NotEmpty(t, p.stdout.String(), "%s: %s", p.cmd, &p.stderr)
				found.addJSON(t, strings.Join(args, " "), p.stdout.String())
			}
			return found
		}
		requireKept(t, ask(release), ask(current))
	})
}

const dashboardToken = "a-token-of-the-test"

func TestRoutesAndMetrics(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		routes := release.routes(t)
		// Some metrics appear with their first event. The manual says which to wait for.
		documented := regexp.MustCompile("`(postern_[a-z_]+)`").FindAllStringSubmatch(release.read(t, "docs/operations.md"), -1)
		require.NotEmpty(t, documented)

		ask := func(b *build) facts {
			db, found := b.install(t), facts{}
			b.fill(t, db.asOwner())
			// These variables are tried here, and POSTERN_DATABASE_URL everywhere else.
			env := []string{"DATABASE_URL=" + db.owner, "POSTERN_DASHBOARD_TOKEN=" + dashboardToken}
			relay := start(t, env, b.postern, "relay", "--from", "waiting", "--to", newWebhook(t, nil).url,
				"--http", "127.0.0.1:0", "--dashboard", "127.0.0.1:0", "--log-format", "json")
			ui := start(t, env, b.postern, "ui", "--http", "127.0.0.1:0")
			sites := map[string]string{
				"relay --http":      relay.address(t, `metrics[^\n]*"url":"`),
				"relay --dashboard": relay.address(t, `dashboard[^\n]*"url":"`),
				"ui":                ui.address(t, ""),
			}
			await(t, "the relay has delivered", func() bool {
				_, metrics := request(t, "GET /metrics", sites["relay --http"], "")
				return regexp.MustCompile(`postern_route_messages_total.*succeeded.* 4\n`).MatchString(metrics)
			})
			_, metrics := request(t, "GET /metrics", sites["relay --http"], "")
			for _, name := range documented {
				require.Contains(t, metrics, "# TYPE "+name[1]+" ", b.name)
			}
			found.addMetrics(t, metrics)
			for site, address := range sites {
				for _, route := range routes {
					found.addRoute(t, site, address, route)
				}
			}
			relay.stop(t)
			ui.stop(t)
			return found
		}
		requireKept(t, ask(release), ask(current))
	})
}

// routes returns the patterns in the build's source and the dashboard's files.
func (b *build) routes(t *testing.T) []string {
	found := facts{"GET /": true}
	for _, text := range literals(b.parse(t)...) {
		if regexp.MustCompile(`^(GET|POST|PUT|DELETE) /\S+$`).MatchString(text) {
			found.add(strings.ReplaceAll(text, "{outbox}", "0"))
		}
	}
	files, err := os.ReadDir(filepath.Join(b.source, "broker/dashboard/static"))
	require.NoError(t, err)
	for _, file := range files {
		found.add("GET /" + file.Name())
	}
	return slices.Sorted(maps.Keys(found))
}

// address waits for the program to say where it listens.
func (p *process) address(t *testing.T, after string) string {
	t.Helper()
	pattern := regexp.MustCompile(after + `(http://127\.0\.0\.1:\d+)`)
	var match []string
	await(t, p.cmd.String()+" listens", func() bool {
		require.False(t, p.ended(), "%s\n%s", p.cmd, &p.stderr)
		match = pattern.FindStringSubmatch(p.stdout.String() + p.stderr.String())
		return match != nil
	})
	return match[1]
}

// request returns the status and media type of an answer, and its body.
func request(t *testing.T, route, address, token string) (answer, body string) {
	t.Helper()
	method, path, _ := strings.Cut(route, " ")
	r, err := http.NewRequestWithContext(t.Context(), method, address+path, nil)
	require.NoError(t, err)
	r.Close = true
	r.Header.Set("Authorization", "Bearer "+token)
	response, err := http.DefaultClient.Do(r)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	media, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type")) // none is an answer too
	return fmt.Sprint(response.StatusCode, " ", media), string(text)
}

func (f facts) addRoute(t *testing.T, site, address, route string) {
	t.Helper()
	// Changes go to an empty queue, so that every site shows the same.
	query := "?queue=dead"
	if !strings.HasPrefix(route, "GET") {
		query = "?queue=empty"
	}
	answer, body := request(t, route+query, address, dashboardToken)
	if strings.HasPrefix(answer, "404") {
		return
	}
	source := site + ": " + route
	withoutToken, _ := request(t, route+query, address, "")
	f.add(source+" answers "+answer, source+" without the token answers "+withoutToken)
	if strings.HasSuffix(answer, "application/json") {
		f.addJSON(t, source, body)
	}
}

func (f facts) addMetrics(t *testing.T, text string) {
	t.Helper()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	require.NoError(t, err)
	for name, family := range families {
		if !strings.HasPrefix(name, "postern_") {
			continue
		}
		for _, metric := range family.Metric {
			var labels []string
			for _, label := range metric.Label {
				if labels = append(labels, label.GetName()); label.GetName() != "outbox" { // which names the test's database
					f.add(fmt.Sprintf("%s has a series with %s=%q", name, label.GetName(), label.GetValue()))
				}
			}
			slices.Sort(labels)
			f.add(fmt.Sprintf("%s is a %s with the labels %v", name, family.GetType(), labels))
		}
	}
}
