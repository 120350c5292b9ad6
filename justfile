# List the recipes.
default:
    @just --list --unsorted

# Run the tests. They start their own servers; POSTERN_PG_BIN picks the PostgreSQL.
test *flags:
    go test -timeout 30m {{ flags }} ./...

# Run go vet and golangci-lint on every module.
lint:
    #!/bin/sh
    set -eu
    for module in $(find . -name go.mod -exec dirname {} \;); do
        (cd "$module" && go vet ./... && golangci-lint run --allow-serial-runners ./...)
    done

# Rewrite migrations/manifest.tsv after a change to the SQL.
generate:
    go generate ./migrations
