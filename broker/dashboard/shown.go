package dashboard

import (
	"time"

	"github.com/postern-outbox/postern/broker"
)

// These forms hold what static/app.js reads, and change with it.

type shownStatus struct {
	Queues    []shownQueue `json:"queues"`
	Truncated bool         `json:"truncated"`
}

type shownQueue struct {
	Queue                 string  `json:"queue"`
	Paused                bool    `json:"paused"`
	Ready                 int64   `json:"ready"`
	Leased                int64   `json:"leased"`
	Scheduled             int64   `json:"scheduled"`
	Retrying              int64   `json:"retrying"`
	Blocked               int64   `json:"blocked"`
	Dead                  int64   `json:"dead"`
	OldestReadyAgeSeconds float64 `json:"oldest_ready_age_seconds"`
	OldestAgeSeconds      float64 `json:"oldest_age_seconds"`
	FailingSeconds        float64 `json:"failing_seconds"`
	LastError             string  `json:"last_error"`
	// Estimated names the counts that are estimates.
	Estimated []string `json:"estimated"`
}

func showStatus(s broker.Status) shownStatus {
	status := shownStatus{Queues: []shownQueue{}, Truncated: s.Truncated}
	for _, q := range s.Queues {
		shown := shownQueue{
			Queue: q.Queue, Paused: q.Paused, OldestReadyAgeSeconds: q.OldestReadyAge.Seconds(), Estimated: []string{},
			OldestAgeSeconds: q.OldestAge.Seconds(), FailingSeconds: q.FailingFor.Seconds(), LastError: q.LastError,
			Ready: q.Ready.N, Leased: q.Leased.N, Scheduled: q.Scheduled.N, Retrying: q.Retrying.N, Blocked: q.Blocked.N, Dead: q.Dead.N,
		}
		states := []string{"ready", "leased", "scheduled", "retrying", "blocked", "dead"}
		for i, count := range []broker.Count{q.Ready, q.Leased, q.Scheduled, q.Retrying, q.Blocked, q.Dead} {
			if count.Estimate {
				shown.Estimated = append(shown.Estimated, states[i])
			}
		}
		status.Queues = append(status.Queues, shown)
	}
	return status
}

type listedLetter struct {
	Queue        string            `json:"queue"`
	ID           string            `json:"id"`
	Subject      string            `json:"subject"`
	Key          string            `json:"key,omitempty"`
	Headers      map[string]string `json:"headers,omitempty"`
	Error        string            `json:"error"`
	Attempts     int               `json:"attempts"`
	HoldsKey     bool              `json:"holds_key"`
	PublishedAt  time.Time         `json:"published_at"`
	DiedAt       time.Time         `json:"died_at"`
	PayloadBytes int               `json:"payload_bytes"`
	Cursor       string            `json:"cursor"`
}

func listLetter(d broker.DeadLetter) listedLetter {
	return listedLetter{
		Queue: d.Queue, ID: d.ID, Subject: d.Subject, Key: d.Key, Headers: d.Headers, Error: d.Error, Attempts: d.Attempts,
		HoldsKey: d.HoldsKey, PublishedAt: d.PublishedAt.UTC(), DiedAt: d.DiedAt.UTC(), PayloadBytes: d.PayloadBytes, Cursor: d.Cursor,
	}
}
