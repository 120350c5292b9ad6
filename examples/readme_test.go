package examples_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReadmeExamplesCompile(t *testing.T) {
	readme, err := os.ReadFile("../README.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```go\r?\n(.*?)```").FindAllSubmatch(readme, -1)
	require.NotEmpty(t, blocks)

	// An overlay places the blocks in this module without writing to it.
	dir, files := t.TempDir(), map[string]string{}
	for i, block := range blocks {
		name := fmt.Sprintf("block%d.go", i)
		files[filepath.Join("shop", name)] = filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), block[1], 0o600))
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": files})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o600))
	output, err := exec.CommandContext(t.Context(), "go", "build", "-overlay", filepath.Join(dir, "overlay.json"), "./shop").CombinedOutput()
	require.NoError(t, err, "%s", output)
}
