//go:build compat

package compat

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// facts is what a build offers, as sentences. A later build may only add to them.
type facts map[string]bool

func (f facts) add(sentences ...string) facts {
	for _, sentence := range sentences {
		f[sentence] = true
	}
	return f
}

// requireKept names each fact of the release that does not hold for this tree.
func requireKept(t *testing.T, released, current facts) {
	t.Helper()
	require.NotEmpty(t, released, "nothing was learnt about the release")
	lost := slices.DeleteFunc(slices.Sorted(maps.Keys(released)), func(fact string) bool { return current[fact] })
	if len(lost) > 0 {
		t.Fatalf("true of the release, but not of this tree:\n%s", strings.Join(lost, "\n"))
	}
	t.Logf("%d facts hold", len(released))
}

// compare puts the same question to each release and to this tree.
func compare(t *testing.T, ask func(*testing.T, *build) facts) {
	eachRelease(t, func(t *testing.T, release *build) { requireKept(t, ask(t, release), ask(t, current)) })
}

func TestGoAPI(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		report, err := output("goapi", "go", "run", ".", release.source, current.source)
		if err != nil {
			t.Fatal(err)
		}
		t.Log(strings.TrimSpace(report))
	})
}

func commandLine(t *testing.T, b *build) facts {
	return facts{}.add(lines(start(t, nil, b.postern, "__describe").succeed(t))...)
}

func TestCommandsAndFlags(t *testing.T) { compare(t, commandLine) }

// The relay answers an unknown name with the list of those that it knows.
func TestConfigKeysAndURLParameters(t *testing.T) {
	const unknown = "zzzzzzzzzzzz"
	listed := regexp.MustCompile(`(?:one of|takes|are) ((?:[\w.]+, )+[\w.]+)`)
	compare(t, func(t *testing.T, b *build) facts {
		db, found := newDatabase(t), facts{}
		// Nothing should connect. Whatever does, reaches this.
		nowhere := newWebhook(t, nil).url
		host := strings.TrimPrefix(nowhere, "http://")
		ask := func(what string, args ...string) []string {
			complaint := b.start(t, db.owner, append([]string{"relay", "--check"}, args...)...).wait().stderr.String()
			match := listed.FindStringSubmatch(complaint)
			require.NotNil(t, match, "%s does not list what %s: %s", b.name, what, complaint)
			names := strings.Split(match[1], ", ")
			for _, name := range names {
				found.add(what + " " + name)
			}
			return names
		}
		ask("the file takes", "--config", writeFile(t, unknown+": 1"))
		ask("a route takes", "--config", writeFile(t, "routes:\n- "+unknown+": 1"))
		ask("a stream source takes", "--from", "nats://"+host+"/S?"+unknown+"=1", "--to", nowhere)
		for _, scheme := range ask("--to takes", "--from", "q", "--to", unknown+"://"+host) {
			sink := scheme + "://" + host + "/0?"
			switch scheme {
			case "http", "https":
				sink = scheme + "://" + host + "/#"
			case "file":
				sink = "file://" + t.TempDir() + "?"
			case "s3":
				sink = "s3://bucket?endpoint=" + nowhere + "&"
			}
			ask(scheme+":// takes", "--from", "q", "--to", sink+unknown+"=1")
		}
		return found
	})
}

// The release's variables are the strings that it passes to Getenv. This tree may
// get to Getenv by another way, so any string of its own counts.
func TestEnvironmentVariables(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		files := release.parse(t)
		constants := map[string]ast.Expr{}
		for _, node := range walk(files...) {
			if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 {
				constants[spec.Names[0].Name] = spec.Values[0]
			}
		}
		var names []ast.Node
		for _, node := range walk(files...) {
			if call, ok := node.(*ast.CallExpr); ok && slices.Contains([]string{"os.Getenv", "os.LookupEnv"}, types.ExprString(call.Fun)) {
				if constant, ok := constants[types.ExprString(call.Args[0])]; ok {
					names = append(names, constant)
				}
				names = append(names, call.Args[0])
			}
		}
		requireKept(t, facts{}.add(literals(names...)...), facts{}.add(literals(current.parse(t)...)...))
	})
}

// parse returns the module's own files that go into the postern command.
func (b *build) parse(t *testing.T) (files []ast.Node) {
	t.Helper()
	paths, err := output(b.source, "go", "list", "-buildvcs=false", "-deps", "-f",
		`{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`, "./cmd/postern")
	require.NoError(t, err)
	for _, path := range lines(paths) {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		files = append(files, file)
	}
	return files
}

func walk(roots ...ast.Node) (nodes []ast.Node) {
	for _, root := range roots {
		nodes = slices.AppendSeq(nodes, ast.Preorder(root))
	}
	return nodes
}

func literals(roots ...ast.Node) (texts []string) {
	for _, node := range walk(roots...) {
		if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			text, _ := strconv.Unquote(literal.Value) // the parser has checked it
			texts = append(texts, text)
		}
	}
	return texts
}
