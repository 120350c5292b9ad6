package main

import (
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

const alertsDir = "../../deploy/prometheus/"

func TestAlertRules(t *testing.T) {
	t.Parallel()
	promtool := testenv.Need(t, "promtool")
	for _, args := range [][]string{{"check", "rules", alertsDir + "alerts.yml"}, {"test", "rules", alertsDir + "alerts_test.yml"}} {
		out, err := exec.CommandContext(t.Context(), promtool, args...).CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
}

// requireAlertsUseKnownMetrics keeps a renamed metric from silencing an alert or outdating the manual.
func requireAlertsUseKnownMetrics(t *testing.T, scraped string) {
	rules, err := os.ReadFile(alertsDir + "alerts.yml")
	require.NoError(t, err)
	for _, name := range regexp.MustCompile(`postern_\w+`).FindAllString(string(rules), -1) {
		require.Contains(t, scraped, "\n"+name+"{")
	}
	manual, err := os.ReadFile("../../docs/operations.md")
	require.NoError(t, err)
	for _, match := range regexp.MustCompile(`# TYPE (postern_\w+)`).FindAllStringSubmatch(scraped, -1) {
		require.Contains(t, string(manual), "`"+match[1]+"`")
	}
}
