package textfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func readContent(t *testing.T, content string) (string, error) {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	text, err := Read(path)
	return string(text), err
}

func TestAByteOrderMarkDecidesTheEncoding(t *testing.T) {
	for content, want := range map[string]string{
		"":                      "",
		"aé":                    "aé",
		"\xef\xbb\xbfaé":        "aé",
		"\xff\xfea\x00\xe9\x00": "aé",
		"\xfe\xff\x00a\x00\xe9": "aé",
		"Latin-1 stays: \xe9":   "Latin-1 stays: \xe9",
	} {
		if got, err := readContent(t, content); err != nil || got != want {
			t.Errorf("%q: got %q, %v", content, got, err)
		}
	}
}

func TestALargeFileIsRefusedRatherThanCut(t *testing.T) {
	if got, err := readContent(t, strings.Repeat("x", maxSize)); err != nil || len(got) != maxSize {
		t.Errorf("at the limit: got %d bytes, %v", len(got), err)
	}
	_, err := readContent(t, strings.Repeat("x", maxSize+1))
	if err == nil || !strings.Contains(err.Error(), "larger than 1024 kB") {
		t.Errorf("past the limit: got %v", err)
	}
}

func TestAMissingFileCanBeToldFromAnUnreadableOne(t *testing.T) {
	dir := t.TempDir()
	if _, err := Read(filepath.Join(dir, "missing")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file: %v", err)
	}
	if _, err := Read(dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a directory: %v", err)
	}
}

func TestLinesKeepTheirNumbersUnderAnyLineEnd(t *testing.T) {
	if got := Lines([]byte("a\r\nb\rc\n\r\nd")); !slices.Equal(got, []string{"a", "b", "c", "", "d"}) {
		t.Errorf("got %q", got)
	}
}
