package dashboard_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/postern-outbox/postern/broker/dashboard"
	"github.com/postern-outbox/postern/test/testenv"
)

func Example() {
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()

	handler, err := dashboard.New(dashboard.Config{
		Outboxes: []dashboard.Outbox{{Name: "shop", Pool: pool}},
		Hosts:    []string{"admin.example.com"},
		Token:    "read-this-from-your-secrets",
	})
	if err != nil {
		log.Panic(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/postern/", http.StripPrefix("/postern", handler))

	page := httptest.NewRecorder()
	mux.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "https://admin.example.com/postern/", nil))
	fmt.Println(page.Code, page.Header().Get("Content-Type"))
	// Output: 200 text/html; charset=utf-8
}
