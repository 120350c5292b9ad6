package promises_test

import (
	"log"
	"os"
	"testing"
	"time"

	"github.com/postern-outbox/postern/test/testenv"
)

// patience bounds every wait.
const patience = time.Minute

func TestMain(m *testing.M) {
	if url := os.Getenv(tellerURL); url != "" {
		if err := runTeller(url, os.Getenv(tellerSchema)); err != nil {
			log.Fatal(err)
		}
		return
	}
	testenv.Main(m)
}
