// Package textfile reads the files that operators write, as any system's editors save them.
// A file that is too large is an error, never cut short.
package textfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxSize = 1 << 20

// Read returns a file as UTF-8 without a byte order mark.
func Read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	decoded := transform.NewReader(f, unicode.BOMOverride(encoding.Nop.NewDecoder()))
	content, err := io.ReadAll(io.LimitReader(decoded, maxSize+1))
	if len(content) > maxSize {
		err = fmt.Errorf("%s is larger than %d kB", path, maxSize>>10)
	}
	return content, errors.Join(err, f.Close())
}

// Lines splits text at any system's line ends.
func Lines(text []byte) []string {
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n")
}
