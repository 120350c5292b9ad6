package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/postern-outbox/postern/cmd/postern/internal/human"
)

// progressBar is a reader that shows on a terminal how much of it has been
// published. A nil one shows nothing.
type progressBar struct {
	terminal io.Writer
	input    io.Reader
	size     int64 // 0 for a pipe
	read     atomic.Int64

	messages int
	drawn    time.Time
	width    int
}

func newProgressBar(terminal io.Writer, input io.Reader) *progressBar {
	bar := &progressBar{terminal: terminal, input: input}
	if file, ok := input.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			bar.size = info.Size()
		}
	}
	return bar
}

func (b *progressBar) Read(p []byte) (int, error) {
	n, err := b.input.Read(p)
	b.read.Add(int64(n))
	return n, err
}

func (b *progressBar) add(messages int) {
	if b == nil {
		return
	}
	b.messages += messages
	if time.Since(b.drawn) < 100*time.Millisecond {
		return
	}
	line := human.Count(b.messages, "message")
	if b.size > 0 {
		const cells = 30
		percent := min(100, int(b.read.Load()*100/b.size))
		line = fmt.Sprintf("[%-*s] %3d%%  %s", cells, strings.Repeat("=", percent*cells/100), percent, line)
	}
	b.drawn, b.width = time.Now(), len(line)
	fmt.Fprint(b.terminal, "\r", line)
}

func (b *progressBar) clear() {
	if b != nil {
		fmt.Fprintf(b.terminal, "\r%*s\r", b.width, "")
	}
}
