# docker build --build-arg VERSION=$(git describe --tags --always) -t postern .
FROM --platform=$BUILDPLATFORM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /postern ./cmd/postern

# No shell and no PostgreSQL, so 'demo', 'dev' and 'bench' cannot start their private servers here.
FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /postern /usr/local/bin/postern
ENTRYPOINT ["/usr/local/bin/postern"]
CMD ["--help"]
